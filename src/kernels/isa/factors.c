/* What turns a product with a tile of integer codes back into real numbers. */
#include "kernels/isa/codes.h"

/* Rows are taken a few at a time, so that they can share the work of crossing the lanes. */
enum { TILE_VECTORS = WH_TILE / VEC_LANES, ROWS = 4 };

VEC_INLINE vec combine(bool sum, vec a, vec b) { return sum ? a + b : vec_max(a, b); }

/* Lane r gets the sum, or the maximum, of the lanes of x[r]. The order is the same for every r. */
VEC_INLINE vec reduce_rows(bool sum, const vec x[ROWS]) {
    vec low = combine(sum, vec_zip32(x[0], x[1], 0), vec_zip32(x[0], x[1], 1));
    vec high = combine(sum, vec_zip32(x[2], x[3], 0), vec_zip32(x[2], x[3], 1));
    vec all = combine(sum, vec_zip64(low, high, 0), vec_zip64(low, high, 1));
    UNROLLED_FOR (int bit = 4; bit < VEC_LANES; bit += bit)
        all = combine(sum, all, vec_swap(all, bit));
    return all;
}

/* Lists where the anchor's vectors are not all zero. An int8 anchor holds only outliers. */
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

void KERNEL(score_anchor)(const wh_job *job, const wh_tile *tile, const char *keys) {
    const wh_head *head = job->head;
    const char *anchor = keys + head->keys.anchor_offset;
    int starts[WH_MAX_DIM / VEC_LANES], stride = wh_operand_bytes(head->head_dim, WH_F32);
    int count = list_vectors(anchor, wh_coded_width(head->head_dim), starts);
    wh_factors *factors = job->key_factors;
    for (int first = tile->first_row, last = first + tile->rows - 1; first <= last; first += ROWS) {
        vec sums[ROWS] = {{0}};
        for (int i = 0; i < count; i++) {
            vec part = load_elements(WH_BF16, anchor + 2L * starts[i], VEC_LANES);
            UNROLLED_FOR (int r = 0; r < ROWS; r++) {
                const char *query = job->queries + wh_min(first + r, last) * stride;
                sums[r] = vec_fma(vec_load(query + 4L * starts[i]), part, sums[r]);
            }
        }
        vec offsets = count ? reduce_rows(true, sums) : sums[0];
        UNROLLED_FOR (int r = 0; r < ROWS; r++)
            factors[wh_min(first + r, last)].offset = offsets[r];
    }
}

/* Every value of a latent tile is the anchor plus its codes. */
static void add_anchor(const wh_job *job, const wh_tile *tile, const float *weights,
                       bool accumulate, float *states) {
    const wh_head *head = job->head;
    _Alignas(WH_LINE) float anchor[WH_MAX_DIM];
    const char *stored = wh_tile_address(&job->keys, tile->start) + head->keys.anchor_offset;
    int starts[WH_MAX_DIM / VEC_LANES];
    if (accumulate && !list_vectors(stored, head->value_columns, starts)) return;
    hadamard(anchor, load_padded(anchor, WH_BF16, stored, head->value_columns));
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

/* These multiply the rows' weights by the values' scales. An unseen value may have any scale: its
 * weight of 0 then gives 0 or NaN, and both vec_max and vec_round_u8 drop a NaN. */
#ifdef VEC_INT8_DOT
VEC_INLINE void scale_rows(float *weights, int first_row, int last, const vec *scales,
                           wh_factors *factors) {
    float inverses[WH_JOB_ROWS + ROWS];
    for (int first = first_row; first <= last; first += ROWS) {
        vec most[ROWS];
        UNROLLED_FOR (int r = 0; r < ROWS; r++) {
            const float *row = weights + wh_min(first + r, last) * WH_SCORE_STRIDE;
            most[r] = vec_splat(1e-35f);
            UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++)
                most[r] = vec_max(vec_load(row + v * VEC_LANES) * scales[v], most[r]);
        }
        vec scale = reduce_rows(false, most) * (1.0f / 255), inverse = 1 / scale;
        memcpy(inverses + first, &inverse, ROWS * sizeof(float));
        UNROLLED_FOR (int r = 0; r < ROWS; r++) factors[wh_min(first + r, last)].scale = scale[r];
    }
    for (int r = first_row; r <= last; r++) {
        float *row = weights + r * WH_SCORE_STRIDE;
        vec x[TILE_VECTORS];
        UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++)
            x[v] = vec_load(row + v * VEC_LANES) * scales[v] * inverses[r];
        UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v += 4)
            vec_store(row + v / 4 * VEC_LANES, vec_round_u8(x[v], x[v + 1], x[v + 2], x[v + 3]));
    }
}
#else
VEC_INLINE void scale_rows(float *weights, int first_row, int last, const vec *scales,
                           wh_factors *factors) {
    for (int r = first_row; r <= last; r++) {
        float *row = weights + r * WH_SCORE_STRIDE;
        for (int v = 0; v < TILE_VECTORS; v++, row += VEC_LANES)
            vec_store(row, vec_max(vec_load(row) * scales[v], vec_splat(0)));
        factors[r].scale = 1;
    }
}
#endif

void KERNEL(scale_weights)(const wh_job *job, const wh_tile *tile, float *weights, bool accumulate,
                           float *states) {
    const wh_head *head = job->head;
    const char *from =
        head->latent ? wh_tile_address(&job->keys, tile->start) + head->keys.scales_offset
                     : wh_tile_address(&job->values, tile->start) + head->values.scales_offset;
    if (head->latent) add_anchor(job, tile, weights, accumulate, states);
    vec scales[TILE_VECTORS];
    UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++) scales[v] = vec_load(from + v * VEC_BYTES);
    scale_rows(weights, tile->first_row, tile->first_row + tile->rows - 1, scales,
               job->value_factors);
}
