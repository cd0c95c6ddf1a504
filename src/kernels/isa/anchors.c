/* The part that a quantised tile's anchor has in the scores, and in a latent's weighted values. */
#include "kernels/isa/quants.h"
#include "kernels/isa/tiles.h"

/* Lists where the anchor's vectors are not all zero. It may hold only outliers. */
VEC_INLINE int list_vectors(const char *anchor, int width, int *starts) {
    int count = 0;
    for (int i = 0; i < width; i += VEC_LANES) {
        uint64_t words[VEC_LANES / 4], any = 0;
        memcpy(words, anchor + 2L * i, sizeof words);
        UNROLLED_FOR (int w = 0; w < VEC_LANES / 4; w++) any |= words[w];
        starts[count] = i;
        count += any != 0;
    }
    return count;
}

const wh_quant_params *KERNEL(score_anchor)(const wh_attend_job *job, const wh_tile *tile,
                                            const char *keys) {
    enum { ROWS = 4 };
    const wh_head *head = job->head;
    const char *anchor = keys + head->keys.anchor_offset;
    int starts[WH_MAX_DIM / VEC_LANES], stride = wh_operand_bytes(head->head_dim, WH_F32);
    int count = head->keys.anchor_offset
                    ? list_vectors(anchor, wh_padded_width(head->head_dim), starts)
                    : 0;
    if (!count) return job->params + tile->first_row;
    wh_quant_params *params = job->params + job->params_stride;
    for (int first = tile->first_row, last = first + tile->rows - 1; first <= last; first += ROWS) {
        vec sums[ROWS] = {{0}};
        for (int i = 0; i < count; i++) {
            vec part = load_elements(WH_BF16, anchor + 2L * starts[i], VEC_LANES);
            UNROLLED_FOR (int r = 0; r < ROWS; r++) {
                const char *query = job->queries + wh_min(first + r, last) * stride;
                sums[r] = vec_fma(vec_load(query + 4L * starts[i]), part, sums[r]);
            }
        }
        vec offsets = vec_reduce_four(true, sums);
        UNROLLED_FOR (int r = 0; r < ROWS; r++) params[wh_min(first + r, last)].offset = offsets[r];
    }
    return params + tile->first_row;
}

bool KERNEL(add_anchor)(const wh_attend_job *job, const wh_tile *tile, bool accumulate,
                        float *states) {
    const wh_head *head = job->head;
    _Alignas(WH_LINE) float anchor[WH_MAX_DIM];
    const char *stored =
        packed_tile(&job->keys, tile->kv_head, tile->start) + head->keys.anchor_offset;
    int starts[WH_MAX_DIM / VEC_LANES];
    if (!head->keys.anchor_offset || !list_vectors(stored, head->value_columns, starts))
        return false;
    rotate_token(&head->keys, anchor, load_padded(anchor, WH_BF16, stored, head->value_columns));
    const float *sums = job->scores + WH_TILE_SUMS + tile->start % WH_SEGMENT / WH_TILE;
    for (int r = tile->first_row; r < tile->first_row + tile->rows; r++) {
        vec sum = vec_splat(sums[r * WH_SCORE_STRIDE]);
        float *values = states + r * wh_state_floats(head->value_dim) + WH_STATE_VALUES;
        for (int i = 0, columns = head->value_columns; i < columns; i += VEC_LANES)
            vec_store(values + i, vec_fma(sum, vec_load(anchor + i),
                                          accumulate ? vec_load(values + i) : (vec){0}));
    }
    return true;
}
