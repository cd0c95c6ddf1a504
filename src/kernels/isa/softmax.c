/* The softmax of one segment, and the states that carry it across segments. */
#include <math.h>

#include "kernels/isa/codes.h"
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

/* Replaces scores by exp(scale * (score - row_max)), and returns their sum. Weights that will
 * become int8 stay f32 for now. */
VEC_INLINE float weigh(wh_type type, float *scores, int begin, int end, float row_max,
                       float scale_log2) {
    vec sums[2] = {{0}, {0}};
    for (int stride = begin; stride < end; stride += STRIDE) {
        UNROLLED_FOR (int half = 0; half < 2; half++) {
            int key = stride + half * 2 * VEC_LANES;
            UNROLLED_FOR (int line = 0; line < 2 * VEC_LANES; line += WH_LINE / 4)
                __builtin_prefetch(scores + 2 * WH_SCORE_STRIDE + key + line, 1);
            vec low = (vec_load(scores + key) - row_max) * scale_log2;
            vec high = (vec_load(scores + key + VEC_LANES) - row_max) * scale_log2;
            if (type != WH_BF16) {
                low = exp2_for(type, low), high = exp2_for(type, high);
                vec_store(scores + key, low);
                vec_store(scores + key + VEC_LANES, high);
                sums[half] += low + high;
            }
#ifdef VEC_BF16_DOT
            if (type == WH_BF16) { /* The rounded weights are summed, so they total 1 in the end. */
                vec weights = vec_round_bf16(exp2_for(type, low), exp2_for(type, high));
                vec_store(scores + key / 2, weights);
                sums[half] = vec_dot_bf16(sums[half], weights, (vec)((uvec){0} + 0x3f803f80));
            }
#endif
        }
    }
    return vec_sum_of(sums[0] + sums[1]);
}

/* The whole strides that hold the keys a row sees, and the largest of their scores. */
typedef struct seen {
    int first, last;
    float largest;
} seen;

VEC_INLINE seen look_at(const wh_job *job, int row, wh_segment s) {
    int begin = (int)wh_max(job->rows[row].begin, s.begin) - s.start;
    int end = (int)wh_min(job->rows[row].end, s.end) - s.start;
    if (begin >= end) return (seen){0, 0, -INFINITY};
    float *scores = job->scores + row * WH_SCORE_STRIDE;
    const wh_row *r = &job->rows[row];
    if (job->head->softcap != 0) KERNEL(cap)(job->head, scores, begin, end);
    if (r->mask || r->slope != 0)
        KERNEL(bias)(job->head, r, scores, s.start, s.start + begin, s.start + end);
    int first = begin & -STRIDE, last = (end + STRIDE - 1) & -STRIDE;
    if (first < begin) hide_outside(scores, first, begin, end);
    if (last > end) hide_outside(scores, last - STRIDE, begin, end);
    return (seen){first, last, largest(scores, first, last)};
}

VEC_INLINE void softmax(wh_type type, const wh_job *job, wh_segment s, float *states) {
    size_t bytes = type == WH_BF16 ? 2 : 4;
    int extent =
        (int)wh_round_up(s.end, wh_is_coded(job->head->values.type) ? WH_TILE : 2) - s.start;
    seen next = look_at(job, 0, s);
    for (int r = 0; r < job->row_count; r++, states += wh_state_floats(job->head->value_dim)) {
        /* Finding the next row's maximum is a long chain that overlaps with this row's work. */
        seen row = next;
        if (r + 1 < job->row_count) next = look_at(job, r + 1, s);
        float *scores = job->scores + r * WH_SCORE_STRIDE;
        if (s.end == job->end && job->rows[r].out)
            for (int at = 0; at < job->head->value_dim * wh_type_bytes(job->head->query_type);
                 at += WH_LINE)
                __builtin_prefetch(job->rows[r].out + at, 1);
        float shift = row.largest == -INFINITY ? 0 : row.largest; /* -inf minus -inf is NaN */
        states[WH_STATE_MAX] = row.largest;
        states[WH_STATE_SUM] =
            weigh(type, scores, row.first, row.last, shift, job->head->scale_log2);
        if (row.first > 0) memset(scores, 0, row.first * bytes);
        if (row.last < extent)
            memset((char *)scores + row.last * bytes, 0, (extent - row.last) * bytes);
    }
}

void KERNEL(softmax)(const wh_job *job, wh_segment s, float *states) {
    if (job->head->weight_operand == WH_BF16) softmax(WH_BF16, job, s, states);
    else if (job->head->weight_operand == WH_INT8) softmax(WH_INT8, job, s, states);
    else softmax(WH_F32, job, s, states);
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
    for (int i = WH_STATE_VALUES; i < WH_STATE_VALUES + head->value_columns; i += VEC_LANES)
        vec_store(left + i, vec_fma(vec_load(lower + i), factor, vec_load(higher + i)));
}

void KERNEL(finish)(const wh_head *head, float *state, float sum, void *out, wh_type out_type) {
    if (wh_is_coded(head->values.type) && sum != 0)
        hadamard(state + WH_STATE_VALUES, head->value_columns);
    for (int i = 0, dim = head->value_dim; i < dim; i += VEC_LANES) {
        vec mean = sum == 0 ? vec_splat(0) : vec_load(state + WH_STATE_VALUES + i) / sum;
        store_elements(out_type, (char *)out + i * wh_type_bytes(out_type), mean, dim - i);
    }
}
