/* Brings a task's queries, keys and values into shared memory as 16-bit rows, whatever form they
 * have. Keys outside the task's arrive as zeros. */
#ifndef WH_CUDA_COPIER_CUH
#define WH_CUDA_COPIER_CUH

#include "cuda/kernels/int8.cuh"
#include "cuda/kernels/rows.cuh"

/* 8 threads fill a tile's row with `width` elements and zeros. `to` is the thread's first chunk. */
template <int ROWS, int WIDTH> DEVICE void copy_aligned(char *to, const char *from, int width) {
    int first = thread_number() % PANEL_CHUNKS * CHUNK_COLUMNS;
    UNROLLED_FOR (int column = 0; column < WIDTH; column += PANEL_COLUMNS)
        copy_async(to + 2 * column * ROWS, from + 2 * (first + column), first + column < width);
}

template <int ROWS, int WIDTH>
DEVICE void copy_row(char *to, const char *from, int width, bool is_aligned) {
    if (is_aligned) return copy_aligned<ROWS, WIDTH>(to, from, width);
    ROLLED_FOR (int i = 0; i < WIDTH / PANEL_CHUNKS; i++) {
        int panel = i / CHUNK_COLUMNS * PANEL_COLUMNS, within = i % CHUNK_COLUMNS;
        int column = panel + thread_number() % PANEL_CHUNKS * CHUNK_COLUMNS + within;
        ((uint16_t *)to)[panel * ROWS + within] =
            column < width ? ((const uint16_t *)from)[column] : 0;
    }
}

/* The pointer that the i-th of the thread's 8 holds. */
DEVICE const char *from_neighbour(const char *own, int i) {
    return from_lane(own, lane_number() / PANEL_CHUNKS * PANEL_CHUNKS + i);
}

template <typename S> struct copier {
    static constexpr int AT_ONCE = S::COPIERS / PANEL_CHUNKS; /* rows */

    const wh_attend_params &a;
    wh_tiles keys = a.keys, values = a.values;
    wh_range seen;
    int decoders; /* the last warps of the block */

    DEVICE copier(const call_lists &lists, const task &t)
        : a(lists.a), seen(t.keys),
          decoders(S::IS_HELPED && t.rows <= GROUP_ROWS ? 2 * GROUP_WARPS : S::COPIERS / WH_WARP) {
        keys.data = t.group->key_data + t.kv_head * keys.head_stride;
        values.data = t.group->value_data + t.kv_head * values.head_stride;
        keys.pages = values.pages = (const int32_t *)(lists.base + t.group->pages);
    }

    static DEVICE unsigned own_row() { return thread_number() % S::COPIERS / PANEL_CHUNKS; }

    /* The thread's others follow at every AT_ONCE rows, through all the panels. */
    static DEVICE char *own_chunk(char *tile) {
        return chunk_at<0>(tile, own_row(), thread_number() % PANEL_CHUNKS);
    }

    /* Each of the 8 threads finds one of their rows. Rows past the last are zeros. */
    static DEVICE const char *find_query(const call_lists &lists, const task &t) {
        int row = least(own_row() + thread_number() % PANEL_CHUNKS * AT_ONCE, t.rows - 1);
        wh_place p = lists.place_of(t.group, t.kv_head, t.first_row + row);
        return wh_row_in(&lists.a.q, &p);
    }

    DEVICE void copy_queries(const char *found, int rows) const {
        ROLLED_FOR (int i = 0;
                    i * AT_ONCE < least(S::ROWS, rows > GROUP_ROWS ? S::ROWS : GROUP_ROWS); i++) {
            copy_row<S::ROWS, S::KEY_WIDTH>(
                own_chunk(S::queries()) + i * AT_ONCE * PANEL_PITCH, from_neighbour(found, i),
                (int)own_row() + i * AT_ONCE < rows ? a.head.head_dim : 0, a.aligned_queries);
        }
    }

    DEVICE int nearest(int key) const { return least(most(key, seen.begin), seen.end - 1); }

    static DEVICE const char *row_of(const wh_tiles &side, unsigned key) {
        if (!side.packed) return wh_row_address(&side, key);
        return wh_tile_address(&side, key) + key % WH_TILE * side.token_stride;
    }

    /* The usual case: the rows of each tile are aligned and evenly spaced. */
    DEVICE void copy_even(char *to, const wh_tiles &side, int width, int start) const {
        constexpr int RUN = S::STEP < WH_TILE ? S::STEP : WH_TILE;
        const char *runs[S::STEP / RUN];
        UNROLLED_FOR (int i = 0; i < S::STEP / RUN; i++) {
            unsigned key = start + i * RUN + own_row();
            runs[i] = side.packed ? wh_tile_address(&side, (unsigned)nearest(key)) +
                                        key % WH_TILE * side.token_stride
                                  : side.data + key * side.token_stride;
        }
        unsigned first = start + own_row() - seen.begin, count = seen.end - seen.begin;
        UNROLLED_FOR (int r = 0; r < S::STEP; r += AT_ONCE) {
            copy_aligned<S::STEP, S::KEY_WIDTH>(to + r * PANEL_PITCH, runs[r / RUN],
                                                first + r < count ? width : 0);
            runs[r / RUN] += AT_ONCE * side.token_stride;
        }
    }

    DEVICE void copy_side(char *tile, const wh_tiles &side, int width, int start) const {
        char *to = own_chunk(tile);
        if (a.aligned_tiles && !side.page_tokens) return copy_even(to, side, width, start);
        /* Each of the 8 threads looks one of their rows up. */
        const char *found =
            row_of(side, nearest(start + own_row() + thread_number() % PANEL_CHUNKS * AT_ONCE));
        ROLLED_FOR (int i = 0; i < S::STEP / AT_ONCE; i++) {
            int key = start + own_row() + i * AT_ONCE;
            copy_row<S::STEP, S::KEY_WIDTH>(to + i * AT_ONCE * PANEL_PITCH,
                                            from_neighbour(found, i),
                                            key == nearest(key) ? width : 0, a.aligned_tiles);
        }
    }

    /* Calls visit(patch, its first row, its first column) for those of a tile that are the warp's.
     */
    template <typename Visit> DEVICE void each_patch(char *tile, Visit visit) const {
        constexpr int STRIPS = S::STEP / PATCH_ROWS;
        int own = S::THREADS / WH_WARP - 1 - uniform(warp_number());
        ROLLED_FOR (int strip = own % STRIPS; strip < STRIPS; strip += decoders)
            ROLLED_FOR (int first = own / STRIPS * PANEL_COLUMNS; first < S::KEY_WIDTH;
                        first += most(decoders / STRIPS, 1) * PANEL_COLUMNS)
                visit((quantized_patch *)(tile + 2 * first * S::STEP +
                                          strip * PATCH_ROWS * PANEL_PITCH),
                      strip * PATCH_ROWS, first);
    }

    DEVICE bool is_seen(int start) const {
        return start + S::STEP > seen.begin && start < seen.end;
    }

    DEVICE void fill(char *tile, const wh_tiles &side, const wh_panel &panel, int width,
                     int start) const {
        if (!is_seen(start)) return;
        if constexpr (S::QUANTIZED) {
            each_patch(tile, [&](quantized_patch *patch, int row, int first) {
                copy_patch(patch, panel, wh_tile_address(&side, (unsigned)nearest(start + row)),
                           (start + row) & (WH_TILE - 1), first, (int)side.token_stride);
            });
        } else {
            copy_side(tile, side, width, start);
        }
    }

    /* Starts a group of copies, which fills a stage. */
    DEVICE void fetch(int stage, int start) const {
        fill(S::keys(stage), keys, a.head.keys, a.head.head_dim, start);
        if (!S::LATENT)
            fill(S::values(stage), values, a.head.values, a.head.value_dim, start - S::STEP);
        commit_copies();
    }

    /* Once those copies have arrived. */
    DEVICE void decode(int stage, int start) const {
        warp_barrier();
        patch_decoder<S::TYPE> decoder;
        ROLLED_FOR (int side = 0; side < (S::LATENT ? 1 : 2); side++, start -= S::STEP) {
            int width = (int)(side ? a.values.token_stride : a.keys.token_stride);
            if (!is_seen(start)) continue;
            each_patch(side ? S::values(stage) : S::keys(stage), [&](quantized_patch *patch,
                                                                     int row, int first) {
                decoder(patch, width - first, {seen.begin - start - row, seen.end - start - row});
            });
        }
    }
};

#endif
