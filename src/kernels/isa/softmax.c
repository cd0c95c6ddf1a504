/* The softmax of one segment, and the states that carry it across segments. */
#include <math.h>

#include "kernels/isa/elements.h"
#include "kernels/isa/exp2.h"

/* Keys are taken this many at a time, from fixed positions, so a key's lane never changes. */
enum { STRIDE_VECTORS = 4, STRIDE = STRIDE_VECTORS * VEC_LANES };

/* Hides the scores of one stride that lie outside begin to end - 1. */
VEC_INLINE void hide_outside(float *scores, int stride, int begin, int end) {
    UNROLLED_FOR (int key = stride; key < stride + STRIDE; key += VEC_LANES) {
        ivec seen = vec_lanes(begin - key, end - key);
        vec_store(scores + key, vec_select(seen, vec_load(scores + key), vec_splat(-INFINITY)));
    }
}

VEC_INLINE float largest(const float *scores, int begin, int end) {
    vec most[STRIDE_VECTORS];
    UNROLLED_FOR (int v = 0; v < STRIDE_VECTORS; v++) most[v] = vec_splat(-INFINITY);
    for (int key = begin; key < end; key += STRIDE) {
        UNROLLED_FOR (int v = 0; v < STRIDE_VECTORS; v++)
            most[v] = vec_max(vec_load(scores + key + v * VEC_LANES), most[v]);
    }
    return vec_max_of(vec_max(vec_max(most[0], most[1]), vec_max(most[2], most[3])));
}

/* Replaces scores by exp(scale * (score - row_max)), and returns their sum. */
VEC_INLINE float weigh(wh_type type, float *scores, int begin, int end, float row_max,
                       float scale_log2) {
    vec sums[2] = {{0}, {0}};
    for (int stride = begin; stride < end; stride += STRIDE) {
        UNROLLED_FOR (int half = 0; half < 2; half++) {
            int key = stride + half * 2 * VEC_LANES;
            vec low = (vec_load(scores + key) - row_max) * scale_log2;
            vec high = (vec_load(scores + key + VEC_LANES) - row_max) * scale_log2;
            if (type == WH_F32) {
                low = exp2_for_f32(low), high = exp2_for_f32(high);
                vec_store(scores + key, low);
                vec_store(scores + key + VEC_LANES, high);
                sums[half] += low + high;
            }
#ifdef VEC_BF16_DOT
            if (type == WH_BF16) { /* The rounded weights are summed, so they total 1 in the end. */
                vec weights = vec_round_bf16(exp2_for_bf16(low), exp2_for_bf16(high));
                vec_store(scores + key / 2, weights);
                sums[half] = vec_dot_bf16(sums[half], weights, (vec)((uvec){0} + 0x3f803f80));
            }
#endif
        }
    }
    return vec_sum_of(sums[0] + sums[1]);
}

void KERNEL(softmax)(const wh_head *head, float *scores, int begin, int end, int extent,
                     float *state) {
    int first = 0, last = 0;
    state[WH_STATE_SUM] = 0;
    if (begin < end) {
        first = begin / STRIDE * STRIDE, last = (end + STRIDE - 1) / STRIDE * STRIDE;
        if (first < begin) hide_outside(scores, first, begin, end);
        if (last > end) hide_outside(scores, last - STRIDE, begin, end);
        float row_max = state[WH_STATE_MAX] = largest(scores, first, last);
        if (row_max == -INFINITY) row_max = 0; /* -inf minus -inf would be NaN */
        state[WH_STATE_SUM] = head->operand_type == WH_BF16
                                  ? weigh(WH_BF16, scores, first, last, row_max, head->scale_log2)
                                  : weigh(WH_F32, scores, first, last, row_max, head->scale_log2);
    }
    size_t bytes = wh_type_bytes(head->operand_type);
    if (first > 0) memset(scores, 0, first * bytes);
    if (last < extent) memset((char *)scores + last * bytes, 0, (extent - last) * bytes);
}

void KERNEL(fold)(const wh_head *head, float *left, const float *right) {
    int floats = wh_state_floats(head->value_dim);
    if (right[WH_STATE_SUM] == 0) return;
    if (left[WH_STATE_SUM] == 0) {
        memcpy(left, right, floats * sizeof(float));
        return;
    }
    /* The side with the lower maximum is scaled down to the other's. */
    float rise = right[WH_STATE_MAX] - left[WH_STATE_MAX];
    const float *lower = rise > 0 ? left : right, *higher = rise > 0 ? right : left;
    vec factor = exp2_for_f32(vec_splat(-fabsf(rise) * head->scale_log2));
    left[WH_STATE_SUM] = lower[WH_STATE_SUM] * factor[0] + higher[WH_STATE_SUM];
    left[WH_STATE_MAX] = higher[WH_STATE_MAX];
    for (int i = WH_STATE_VALUES; i < WH_STATE_VALUES + head->value_dim; i += VEC_LANES)
        vec_store(left + i, vec_fma(vec_load(lower + i), factor, vec_load(higher + i)));
}

void KERNEL(finish)(const wh_head *head, const float *state, void *out, wh_type out_type) {
    float sum = state[WH_STATE_SUM];
    for (int i = 0, dim = head->value_dim; i < dim; i += VEC_LANES) {
        vec mean = sum == 0 ? vec_splat(0) : vec_load(state + WH_STATE_VALUES + i) / sum;
        store_elements(out_type, (char *)out + i * wh_type_bytes(out_type), mean, dim - i);
    }
}
