/* The sizes of an attend kernel, and the layout of its shared memory. */
#ifndef WH_CUDA_TILES_CUH
#define WH_CUDA_TILES_CUH

#include "cuda/kernels/warp.cuh"

enum { GROUP_WARPS = 4, GROUP_THREADS = GROUP_WARPS * WH_WARP, GROUP_ROWS = 16 * GROUP_WARPS };

/* A tile of 16-bit rows is cut into panels of 64 columns. Within a row of a panel the chunks are
 * permuted, so that the same chunk of 8 rows lies in every bank. */
enum { PANEL_COLUMNS = 64, PANEL_PITCH = 128, PANEL_CHUNKS = 8, CHUNK_COLUMNS = 8 };

struct alignas(WH_CHUNK) chunk {
    uint32_t words[4];
};

template <int ROWS> DEVICE char *chunk_at(char *tile, unsigned row, unsigned index) {
    return tile + index / PANEL_CHUNKS * (ROWS * PANEL_PITCH) + row * PANEL_PITCH +
           (index ^ row) % PANEL_CHUNKS * WH_CHUNK;
}

/* Two groups of warps multiply. Each has rows of its own, unless registers or shared memory are
 * short: then SPLIT warps compute the same scores, and share out the columns. On Hopper a third
 * group does the copying, and gives them most of its registers. */
template <wh_type TYPE_, bool QUANTIZED_, bool HOPPER_, int KEY_WIDTH_> struct sizes {
    static constexpr wh_type TYPE = TYPE_;
    static constexpr bool QUANTIZED = QUANTIZED_, HOPPER = HOPPER_, LATENT = KEY_WIDTH_ > 256;
    static constexpr int KEY_WIDTH = KEY_WIDTH_, VALUE_WIDTH = LATENT ? 512 : KEY_WIDTH;
    static constexpr int SPLIT = KEY_WIDTH <= (HOPPER ? 256 : 128) ? 1
                                 : LATENT && QUANTIZED && !HOPPER  ? 4
                                                                   : 2;
    static constexpr int ROWS = 2 * GROUP_ROWS / SPLIT, COLUMNS = VALUE_WIDTH / SPLIT;
    static constexpr int STEP = (KEY_WIDTH > 128 ? 32 : 64) * (HOPPER ? 2 : 1);

    static constexpr int MULTIPLIERS = 2 * GROUP_THREADS;
    static constexpr int THREADS = MULTIPLIERS + HOPPER * GROUP_THREADS;
    static constexpr int COPIERS = HOPPER ? GROUP_THREADS : THREADS;
    static constexpr int FIRST_REGISTERS = 168; /* each of 384 threads starts with these */
    static constexpr int COPIER_REGISTERS = QUANTIZED ? 88 : COLUMNS > 128 ? 56 : 72;
    static constexpr int MULTIPLIER_REGISTERS = (3 * FIRST_REGISTERS - COPIER_REGISTERS) / 2;

    static constexpr bool IS_HELPED =
        HOPPER && QUANTIZED && KEY_WIDTH <= 128; /* by an idle group */

    /* A stage has a step's keys, and the values of the step before. */
    static constexpr int STAGES = KEY_WIDTH <= (HOPPER ? 128 : 64) ? 3 : 2;
    static constexpr int QUERY_BYTES = 2 * ROWS * KEY_WIDTH, KEY_BYTES = 2 * STEP * KEY_WIDTH;
    static constexpr int STAGE_BYTES = LATENT ? KEY_BYTES : 2 * KEY_BYTES;
    static constexpr int TILE_BYTES = QUERY_BYTES + STAGES * STAGE_BYTES;
    static constexpr int SHARED_BYTES = TILE_BYTES + sizeof(int);
    static constexpr int CARRY_FLOATS = MULTIPLIERS * (WH_QUAD + COLUMNS / 2);

    static DEVICE char *queries() { return shared_memory(); }
    static DEVICE char *keys(int stage) {
        return shared_memory() + QUERY_BYTES + stage * STAGE_BYTES;
    }
    static DEVICE char *values(int stage) { return keys(stage) + (LATENT ? 0 : KEY_BYTES); }
    static DEVICE int after(int stage) { return stage + 1 == STAGES ? 0 : stage + 1; }
    static DEVICE int &next_task() { return *(int *)(shared_memory() + TILE_BYTES); }
};

/* A thread's place in a block's products. Of each tile of 16 x 8, a lane holds rows row(0) and
 * row(1), at columns pair() and the next. */
template <typename S> struct thread_place {
    unsigned warp = uniform(warp_number());

    DEVICE int warpgroup() const { return warp / GROUP_WARPS; }
    DEVICE int group_row() const { return S::SPLIT == 1 ? warpgroup() * GROUP_ROWS : 0; }
    DEVICE int warp_row() const { return warp % (S::ROWS / 16) * 16; }
    DEVICE int row(int half) const { return warp_row() + 8 * half + lane_number() / 4; }
    DEVICE int first_column() const {
        return S::SPLIT == 1 ? 0 : warp / (S::ROWS / 16) * S::COLUMNS;
    }
    static DEVICE int pair() { return lane_number() % 4 * 2; }
};

#endif
