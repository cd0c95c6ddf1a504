/* Brings a step of keys and values into shared memory as 16-bit rows, whatever form they have. */
#ifndef WH_CUDA_STEPS_CUH
#define WH_CUDA_STEPS_CUH

#include "cuda/kernels/elements.cuh"

/* The sizes that one attend kernel is built for. A warp has ROW_TILES tiles of 16 rows. A wide
 * value is shared out between two warps, which both compute the scores. */
template <wh_type TYPE_, int KEY_WIDTH_, int VALUE_WIDTH_, int ROW_TILES_> struct sizes {
    static constexpr wh_type TYPE = TYPE_;
    static constexpr int KEY_WIDTH = KEY_WIDTH_, VALUE_WIDTH = VALUE_WIDTH_, ROW_TILES = ROW_TILES_;
    static constexpr int SPLIT = VALUE_WIDTH > 256 ? 2 : 1, COLUMNS = VALUE_WIDTH / SPLIT;
    static constexpr int WARP_ROWS = 16 * ROW_TILES, ROWS = WH_WARPS / SPLIT * WARP_ROWS;
    /* It decides the order of the arithmetic, so it must not depend on ROW_TILES. */
    static constexpr int STEP = KEY_WIDTH <= 64 ? WH_MOST_STEP : 32;
    static constexpr int PITCH = 2 * KEY_WIDTH + WH_CHUNK, CODE_PITCH = KEY_WIDTH + WH_CHUNK;
};

/* Fills `rows` rows of BYTES with row_bytes from each row_at(r), and zeros. That may be NULL. */
template <int BYTES, typename Rows>
DEVICE void copy_rows(const wh_attend_launch &a, char *to, int rows, int row_bytes, Rows row_at) {
    constexpr int CHUNKS = BYTES / WH_CHUNK;
    ROLLED_FOR (unsigned i = thread_number(); i < (unsigned)rows * CHUNKS; i += WH_THREADS) {
        int row = i / CHUNKS, at = i % CHUNKS * WH_CHUNK;
        const char *from = row_at(row);
        char *chunk = to + row * (BYTES + WH_CHUNK) + at;
        int bytes = row_bytes - at < WH_CHUNK ? row_bytes - at : WH_CHUNK;
        if (!from || bytes <= 0) {
            copy_async(chunk, (const char *)a.tiles, 0); /* from any address that exists */
        } else if ((uintptr_t)from % WH_CHUNK == 0) {
            copy_async(chunk, from + at, bytes);
        } else {
            ROLLED_FOR (int byte = 0; byte < WH_CHUNK; byte += 2)
                *(uint16_t *)(chunk + byte) =
                    byte < bytes ? *(const uint16_t *)(from + at + byte) : 0;
        }
    }
}

/* The same for the usual case, with no test in its loop: whole, aligned rows at one stride. */
template <int ROWS, int BYTES>
DEVICE void copy_whole_rows(char *to, const char *from, int64_t stride) {
    constexpr int ROW_THREADS = BYTES % 128 ? 4 : 8, AT_ONCE = WH_THREADS / ROW_THREADS;
    int row = thread_number() / ROW_THREADS, at = thread_number() % ROW_THREADS * WH_CHUNK;
    to += row * (BYTES + WH_CHUNK) + at, from += row * stride + at;
    UNROLLED_FOR (int r = 0; r < ROWS; r += AT_ONCE, from += AT_ONCE * stride)
        UNROLLED_FOR (int byte = 0; byte < BYTES; byte += ROW_THREADS * WH_CHUNK)
            copy_async(to + r * (BYTES + WH_CHUNK) + byte, from + byte, WH_CHUNK);
}

/* One KV head of one sequence. Keys outside `seen` are never read, and arrive as zeros. */
template <typename S> struct step_source {
    const wh_attend_launch &a;
    const wh_kv_tiles *tiles;
    int kv_head;
    wh_range seen;

    DEVICE bool is_coded() const { return a.head.keys.type == WH_INT8; }
    DEVICE bool holds(int key) const { return key >= seen.begin && key < seen.end; }

    /* Gives the tile that the step lies in, if the pages are ours. */
    template <int BYTES>
    DEVICE const char *copy_side(char *to, const wh_tiles *side, int64_t head_stride, int width,
                                 int start) const {
        int64_t head = kv_head * head_stride, stride = side->token_stride;
        const char *tile = side->packed ? wh_tile_address(side, start) + head : nullptr;
        const char *first =
            tile ? tile + start % WH_TILE * stride : side->data + head + start * stride;
        bool is_run = tile || !side->page_tokens;
        int row_bytes = wh_stored_row_bytes(a.head.keys.type, width);
        if (is_run && row_bytes == BYTES && ((uintptr_t)first | stride) % WH_CHUNK == 0 &&
            holds(start) && holds(start + S::STEP - 1)) {
            copy_whole_rows<S::STEP, BYTES>(to, first, stride);
            return tile;
        }
        copy_rows<BYTES>(a, to, S::STEP, row_bytes, [&](int row) {
            if (!holds(start + row)) return (const char *)nullptr;
            return is_run ? first + row * stride : wh_row_address(side, start + row) + head;
        });
        return tile;
    }

    template <int BYTES> DEVICE void copy_run(char *to, const char *from, int bytes) const {
        copy_rows<BYTES>(a, to, 1, bytes, [&](int) { return from; });
    }

    DEVICE void copy_codes(char *stage, int start) const {
        constexpr int SCALE_BYTES = S::STEP * sizeof(float);
        const wh_head &head = a.head;
        int scales = start % WH_TILE * sizeof(float);
        const char *tile =
            copy_side<S::KEY_WIDTH>(stage, &tiles->keys, a.key_head_stride, head.head_dim, start);
        copy_run<SCALE_BYTES>(stage + a.shared.key_scales, tile + head.keys.scales_offset + scales,
                              SCALE_BYTES);
        copy_run<2 * S::KEY_WIDTH>(stage + a.shared.anchor, tile + head.keys.anchor_offset,
                                   2 * wh_coded_width(head.head_dim));
        if (!a.shared.values) return;
        tile = copy_side<S::KEY_WIDTH>(stage + a.shared.value_codes, &tiles->values,
                                       a.value_head_stride, head.value_dim, start);
        copy_run<SCALE_BYTES>(stage + a.shared.value_scales,
                              tile + head.values.scales_offset + scales, SCALE_BYTES);
    }

    /* Starts a group of copies, which is empty past the last key. */
    DEVICE void fetch(char *stage, int start) const {
        if (start < seen.end && is_coded()) {
            copy_codes(stage, start);
        } else if (start < seen.end) {
            copy_side<2 * S::KEY_WIDTH>(stage, &tiles->keys, a.key_head_stride, a.head.head_dim,
                                        start);
            if (a.shared.values)
                copy_side<2 * S::KEY_WIDTH>(stage + a.shared.values, &tiles->values,
                                            a.value_head_stride, a.head.value_dim, start);
        }
        commit_copies();
    }

    /* Makes anchor + H (scale * codes) of one side. A thread takes half a block, and the lane next
     * to it the other half. */
    DEVICE void decode_side(char *to, const char *codes, const float *scales,
                            const uint16_t *anchor, int width, int start) const {
        constexpr int HALF = WH_ROTATED_BLOCK / 2;
        struct alignas(WH_CHUNK) chunk {
            uint32_t words[4];
        };
        ROLLED_FOR (int i = thread_number(); i < S::STEP * S::KEY_WIDTH / HALF; i += WH_THREADS) {
            int key = i / 2 % S::STEP, block = i / 2 / S::STEP * WH_ROTATED_BLOCK;
            int column = block + i % 2 * HALF;
            bool whole = block + WH_ROTATED_BLOCK <= width;
            chunk bytes = *(const chunk *)(codes + key * S::CODE_PITCH + column);
            float x[HALF];
            UNROLLED_FOR (int j = 0; j < HALF; j++)
                x[j] = (int8_t)(bytes.words[j / 4] >> j % 4 * 8);
            UNROLLED_FOR (int bit = 1; bit < HALF; bit *= 2) {
                UNROLLED_FOR (int j = 0; j < HALF; j++) {
                    if (j & bit) continue;
                    float sum = x[j] + x[j | bit];
                    x[j | bit] = x[j] - x[j | bit];
                    x[j] = sum;
                }
            }
            bool exists = holds(start + key) && column < width;
            float scale = exists ? scales[key] * rotation_scale(whole) : 0;
            chunk halves[2];
            UNROLLED_FOR (int j = 0; j < HALF; j += 2) {
                float pair[2];
                UNROLLED_FOR (int k = 0; k < 2; k++) {
                    /* Beside half a block there are only zeros. */
                    float turned = fmaf(x[j + k], i % 2 ? -1.0f : 1.0f, exchange(x[j + k], 1));
                    float base = anchor && exists ? widen<WH_BF16>(anchor[column + j + k]) : 0;
                    pair[k] = fmaf(turned, scale, base);
                }
                halves[j / 8].words[j / 2 % 4] = pack<S::TYPE>(pair[0], pair[1]);
            }
            chunk *row = (chunk *)(to + key * S::PITCH + 2 * column);
            row[0] = halves[0], row[1] = halves[1];
        }
    }

    DEVICE void decode(char *to, const char *stage, int start) const {
        const wh_shared_layout &s = a.shared;
        decode_side(to, stage, (const float *)(stage + s.key_scales),
                    (const uint16_t *)(stage + s.anchor), wh_coded_width(a.head.head_dim), start);
        if (s.values)
            decode_side(to + s.values, stage + s.value_codes,
                        (const float *)(stage + s.value_scales), nullptr,
                        wh_coded_width(a.head.value_dim), start);
    }
};

/* A key that a row does not see has weight 0, but 0 times NaN or infinity is NaN. So such values
 * become 0, and their key is marked, to spoil only the rows that see it. */
template <typename S> DEVICE void take_out_non_finite(char *values, bool *spoilt) {
    constexpr uint32_t EXPONENT = S::TYPE == WH_BF16 ? 0x7f80 : 0x7c00;
    ROLLED_FOR (int key = warp_number(); key < S::STEP; key += WH_WARPS) {
        uint32_t *pairs = (uint32_t *)(values + key * S::PITCH);
        bool found = false;
        UNROLLED_FOR (int i = 0; i < S::VALUE_WIDTH / 2; i += WH_WARP) {
            uint32_t &pair = pairs[i + lane_number()];
            if ((pair & EXPONENT) == EXPONENT || (pair >> 16 & EXPONENT) == EXPONENT)
                pair = 0, found = true;
        }
        found = any_lane(found);
        if (lane_number() == 0) spoilt[key] = found;
    }
}

#endif
