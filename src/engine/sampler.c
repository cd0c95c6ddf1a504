/* Greedy, temperature, top-k and top-p sampling, by selection instead of sorting. */
#include "engine/sampler.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"

typedef struct candidate {
    float logit, weight;
    int32_t id;
} candidate;

struct wh_sampler {
    wh_sampler_desc desc;
    uint64_t random;
    candidate candidates[]; /* [vocabulary], unless the temperature is 0 */
};

wh_status wh_sampler_create(const wh_sampler_desc *desc, wh_sampler **sampler) {
    WH_TRY(wh_check_range("vocabulary", desc->vocabulary, 1, INT32_MAX));
    WH_TRY(wh_check_range("top_k", desc->top_k, 0, INT32_MAX));
    if (!(desc->temperature >= 0 && isfinite(desc->temperature)))
        return WH_FAIL(WH_INVALID, "temperature must be a finite number, and not negative");
    if (!(desc->top_p >= 0 && desc->top_p <= 1))
        return WH_FAIL(WH_INVALID, "top_p must be from 0 to 1");

    size_t candidates = desc->temperature > 0 ? desc->vocabulary : 0;
    wh_sampler *made = wh_calloc(1, sizeof *made + candidates * sizeof(candidate), "a sampler");
    if (!made) return WH_NO_MEMORY;
    made->desc = *desc;
    made->random = desc->seed;
    *sampler = made;
    return WH_OK;
}

void wh_sampler_destroy(wh_sampler *sampler) { free(sampler); }

/* SplitMix64: unlike libc's generators, it gives unrelated streams for neighbouring seeds. */
static uint64_t next_random(uint64_t *state) {
    uint64_t bits = *state += 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
}

static void swap(candidate *a, candidate *b) {
    candidate held = *a;
    *a = *b;
    *b = held;
}

/* Moves to the front the fewest top-ranked candidates whose weights reach `target`, and counts
 * them. The lowest-ranked of them comes last. This is quickselect, with weights for ranks. */
static int keep_best(candidate *c, int count, double target) {
    uint64_t pivots = 0;
    int low = 0, high = count; /* all before low are kept, and none from high on */
    while (high - low > 1) {
        swap(&c[low + (int)(next_random(&pivots) % (uint64_t)(high - low))], &c[high - 1]);
        candidate pivot = c[high - 1];
        int split = low;
        for (int i = low; i < high - 1; i++) { /* no branch: it would be mispredicted */
            candidate next = c[i];
            swap(&c[split], &c[i]);
            split +=
                (next.logit > pivot.logit) | ((next.logit == pivot.logit) & (next.id < pivot.id));
        }
        swap(&c[split], &c[high - 1]);

        double ahead = 0;
        for (int i = low; i < split; i++) ahead += c[i].weight;
        if (split > low && ahead >= target) {
            high = split;
            continue;
        }
        target -= ahead + pivot.weight;
        low = split + 1;
        if (target <= 0) return low;
    }
    return high;
}

static double total_weight(const candidate *c, int count) {
    double total = 0;
    for (int i = 0; i < count; i++) total += c[i].weight;
    return total;
}

static bool is_allowed(const wh_sampler_desc *desc, int32_t id) {
    return !desc->allowed || desc->allowed[id];
}

/* Top-k, top-p and the draw itself are each a cut through the ranking at some running weight. */
static int32_t draw(wh_sampler *sampler, const float *logits, float highest) {
    const wh_sampler_desc *desc = &sampler->desc;
    candidate *c = sampler->candidates;
    int count = 0;
    for (int32_t id = 0; id < desc->vocabulary; id++)
        if (is_allowed(desc, id) && logits[id] > -INFINITY)
            c[count++] = (candidate){logits[id], 1, id};
    if (desc->top_k > 0 && desc->top_k < count) count = keep_best(c, count, desc->top_k);

    for (int i = 0; i < count; i++)
        c[i].weight = expf((float)(((double)c[i].logit - highest) / desc->temperature));
    if (desc->top_p > 0 && desc->top_p < 1)
        count = keep_best(c, count, desc->top_p * total_weight(c, count));

    double uniform = (double)(next_random(&sampler->random) >> 11) * 0x1p-53;
    return c[keep_best(c, count, uniform * total_weight(c, count)) - 1].id;
}

wh_status wh_sampler_pick(wh_sampler *sampler, const float *logits, int32_t *id) {
    const wh_sampler_desc *desc = &sampler->desc;
    int32_t best = -1;
    float highest = -INFINITY;
    for (int32_t i = 0; i < desc->vocabulary; i++) {
        if (logits[i] <= highest) continue;
        if (!isfinite(logits[i]))
            return WH_FAIL(WH_INVALID, "the logit of token %d is not a finite number", i);
        if (!is_allowed(desc, i)) continue;
        best = i;
        highest = logits[i];
    }
    if (best < 0) return WH_FAIL(WH_INVALID, "no allowed token has a finite logit");
    *id = desc->temperature > 0 ? draw(sampler, logits, highest) : best;
    return WH_OK;
}
