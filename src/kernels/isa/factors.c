/* What turns a product with a tile of integer codes back into real numbers. */
#include "kernels/isa/codes.h"

enum { TILE_VECTORS = WH_TILE / VEC_LANES };

static void load_anchor(const wh_panel *keys, const char *tile, int width, float *anchor) {
    hadamard(anchor, load_padded(anchor, WH_BF16, tile + keys->anchor_offset, width));
}

void KERNEL(score_anchor)(const wh_job *job, const wh_tile *tile, const char *keys) {
    const wh_head *head = job->head;
    _Alignas(WH_LINE) float anchor[WH_MAX_DIM];
    int width = wh_coded_width(head->head_dim), stride = wh_operand_bytes(head->head_dim, WH_F32);
    load_anchor(&head->keys, keys, width, anchor);
    for (int r = tile->first_row, end = r + tile->rows; r < end; r++) {
        const float *query = (const float *)(job->queries + r * stride);
        vec sums[2] = {{0}, {0}};
        int i = 0;
        for (; i + 2 * VEC_LANES <= width; i += 2 * VEC_LANES)
            UNROLLED_FOR (int v = 0; v < 2; v++)
                sums[v] = vec_fma(vec_load(query + i + v * VEC_LANES),
                                  vec_load(anchor + i + v * VEC_LANES), sums[v]);
        if (i < width) sums[0] = vec_fma(vec_load(query + i), vec_load(anchor + i), sums[0]);
        job->key_factors[r].offset = vec_sum_of(sums[0] + sums[1]);
    }
}

/* Every value of a latent tile is the anchor plus its codes. */
static void add_anchor(const wh_job *job, const wh_tile *tile, const float *weights,
                       bool accumulate, float *states) {
    const wh_head *head = job->head;
    _Alignas(WH_LINE) float anchor[WH_MAX_DIM];
    load_anchor(&head->keys, wh_tile_address(&job->keys, tile->start), head->value_columns, anchor);
    for (int r = tile->first_row; r < tile->first_row + tile->rows; r++) {
        vec sums = {0};
        UNROLLED_FOR (int i = 0; i < WH_TILE; i += VEC_LANES)
            sums += vec_load(weights + r * WH_SCORE_STRIDE + i);
        vec total = vec_splat(vec_sum_of(sums));
        float *values = states + r * wh_state_floats(head->value_dim) + WH_STATE_VALUES;
        for (int i = 0, columns = head->value_columns; i < columns; i += VEC_LANES)
            vec_store(values + i, vec_fma(total, vec_load(anchor + i),
                                          accumulate ? vec_load(values + i) : (vec){0}));
    }
}

/* Multiplies a row's weights by the values' scales, in place, and returns the scale that is left.
 */
VEC_INLINE float scale_row(float *weights, const vec *scales) {
    vec scaled[TILE_VECTORS];
    /* An unseen value may have any scale. Its weight of 0 then gives 0 or NaN, which vec_max drops.
     */
    UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++)
        scaled[v] = vec_max(vec_load(weights + v * VEC_LANES) * scales[v], vec_splat(0));
#ifdef VEC_INT8_DOT
    vec most = vec_splat(1e-35f);
    UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++) most = vec_max(scaled[v], most);
    float scale = vec_max_of(most) * (1.0f / 255), inverse = 1 / scale;
    UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v += 4)
        vec_store(weights + v / 4 * VEC_LANES,
                  vec_round_u8(scaled[v] * inverse, scaled[v + 1] * inverse,
                               scaled[v + 2] * inverse, scaled[v + 3] * inverse));
    return scale;
#else
    UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++) vec_store(weights + v * VEC_LANES, scaled[v]);
    return 1;
#endif
}

void KERNEL(scale_weights)(const wh_job *job, const wh_tile *tile, float *weights, bool accumulate,
                           float *states) {
    const wh_head *head = job->head;
    const char *from =
        head->latent ? wh_tile_address(&job->keys, tile->start) + head->keys.scales_offset
                     : wh_tile_address(&job->values, tile->start) + head->values.scales_offset;
    if (head->latent) add_anchor(job, tile, weights, accumulate, states);
    vec scales[TILE_VECTORS];
    UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++) scales[v] = vec_load(from + v * VEC_BYTES);
    wh_factors *factors = job->value_factors;
    for (int r = tile->first_row, end = r + tile->rows; r < end; r++)
        factors[r].scale = scale_row(weights + r * WH_SCORE_STRIDE, scales);
}
