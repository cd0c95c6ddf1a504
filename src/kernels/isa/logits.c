/* Passes over a row of logits, for choosing and scoring tokens. */
#include <float.h>
#include <math.h>

#include "kernels/isa/codecs.h"
#include "kernels/isa/exp2.h"

/* A block's vectors are independent of each other, which hides the instructions' latency. */
enum { WAYS = 4, BLOCK = WAYS * VEC_LANES };
enum { RUN = 16 * BLOCK }; /* terms summed in f32 before they join a total */

/* The block at `start`. One that passes the row's end is copied, and padded with -infinity. */
VEC_INLINE const float *block_at(const float *x, int start, int count, float *padded) {
    if (__builtin_expect(start + BLOCK <= count, 1)) return x + start;
    for (int i = 0; i < BLOCK; i++) padded[i] = start + i < count ? x[start + i] : -INFINITY;
    return padded;
}

VEC_INLINE vec masked(ivec mask, vec x) { return (vec)(mask & (ivec)x); }

VEC_INLINE float sum_of_ways(const vec *x) { return vec_sum_of((x[0] + x[1]) + (x[2] + x[3])); }

VEC_INLINE bool any(ivec mask) { return vec_max_of(masked(mask, vec_splat(1))) > 0; }

static float find_highest(const float *x, int count) {
    float padded[BLOCK];
    vec most[WAYS];
    ivec broken = {0};
    UNROLLED_FOR (int way = 0; way < WAYS; way++) most[way] = vec_splat(-INFINITY);
    for (int start = 0; start < count; start += BLOCK) {
        const float *block = block_at(x, start, count, padded);
        UNROLLED_FOR (int way = 0; way < WAYS; way++) {
            vec logits = vec_load(block + way * VEC_LANES);
            most[way] = vec_max(logits, most[way]);
            broken |= (ivec)vec_abs(logits) > (ivec)vec_splat(INFINITY);
        }
    }
    UNROLLED_FOR (int way = 1; way < WAYS; way++) most[0] = vec_max(most[way], most[0]);
    return any(broken) ? NAN : vec_max_of(most[0]);
}

static void weigh(const float *x, int count, float highest, double temperature, float *weights) {
    /* Neither 0 nor infinity, which would make NaN of the lowest or the highest logit. */
    float factor = (float)fmin(fmax(M_LOG2E / temperature, FLT_MIN), FLT_MAX);
    for (int i = 0; i < count; i += VEC_LANES) {
        vec exponent = (load_elements(WH_F32, x + i, count - i) - highest) * factor;
        store_elements(WH_F32, weights + i, exp2_for_f32(exponent), count - i);
    }
}

static wh_tally tally(const float *x, const float *weights, int count, float low) {
    float padded[2][BLOCK];
    wh_tally total = {0};
    for (int run = 0; run < count; run += RUN) {
        vec sums[WAYS] = {0};
        ivec counts = {0};
        for (int start = run; start < count && start < run + RUN; start += BLOCK) {
            const float *block = block_at(x, start, count, padded[0]);
            const float *terms = weights ? block_at(weights, start, count, padded[1]) : NULL;
            UNROLLED_FOR (int way = 0; way < WAYS; way++) {
                ivec above = vec_load(block + way * VEC_LANES) > low;
                counts -= above;
                if (terms) sums[way] += masked(above, vec_load(terms + way * VEC_LANES));
            }
        }
        total.count += (int)vec_sum_of(__builtin_convertvector(counts, vec));
        total.weight += sum_of_ways(sums);
    }
    return total;
}

static int gather(const float *x, int count, float low, float high, int32_t *ids) {
    float padded[BLOCK];
    int found = 0;
    for (int start = 0; start < count; start += BLOCK) {
        const float *block = block_at(x, start, count, padded);
        ivec inside = {0};
        UNROLLED_FOR (int way = 0; way < WAYS; way++) {
            vec logits = vec_load(block + way * VEC_LANES);
            inside |= (logits > low) & (logits <= high);
        }
        if (!any(inside)) continue;
        for (int id = start; id < count && id < start + BLOCK; id++) {
            ids[found] = id; /* no branch: it would be mispredicted */
            found += (x[id] > low) & (x[id] <= high);
        }
    }
    return found;
}

static double log_sum_exp(const float *x, int count) {
    float padded[BLOCK], highest = find_highest(x, count);
    if (!isfinite(highest)) return highest;
    double total = 0;
    for (int run = 0; run < count; run += RUN) {
        vec sums[WAYS] = {0};
        for (int start = run; start < count && start < run + RUN; start += BLOCK) {
            const float *block = block_at(x, start, count, padded);
            UNROLLED_FOR (int way = 0; way < WAYS; way++)
                sums[way] += exp2_for_f32((vec_load(block + way * VEC_LANES) - highest) * LOG2_E);
        }
        total += sum_of_ways(sums);
    }
    return highest + log(total);
}

/* The mean of p - q under p, less the gap between their totals. That is taken from each term, as
 * near as f32 can, so that a small result is not the difference of large sums. */
static double divergence(const float *p, const float *q, int count, double p_total,
                         double q_total) {
    float padded[2][BLOCK], shift = (float)p_total, gap = (float)(p_total - q_total);
    double weight = 0, sum = 0;
    for (int run = 0; run < count; run += RUN) {
        vec weights[WAYS] = {0}, sums[WAYS] = {0};
        for (int start = run; start < count && start < run + RUN; start += BLOCK) {
            const float *ps = block_at(p, start, count, padded[0]);
            const float *qs = block_at(q, start, count, padded[1]);
            UNROLLED_FOR (int way = 0; way < WAYS; way++) {
                vec logits = vec_load(ps + way * VEC_LANES);
                vec lead = logits - vec_load(qs + way * VEC_LANES) - gap;
                vec chance = exp2_for_f32((logits - shift) * LOG2_E);
                weights[way] += chance;
                sums[way] += masked(chance > 0, chance * lead);
            }
        }
        weight += sum_of_ways(weights);
        sum += sum_of_ways(sums);
    }
    return sum / weight + (gap - (p_total - q_total));
}

const wh_logit_kernels KERNEL(logit_kernels) = {find_highest, weigh,       tally,
                                                gather,       log_sum_exp, divergence};
