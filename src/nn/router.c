/* Scores the experts for one token, and picks the best of the best groups. */
#include "nn/feed_forward.h"

#include <math.h>
#include <string.h>

#include "kernels/kernels.h"

static void score(const wh_routing *r, float *x) {
    double total = r->sigmoid ? 0 : wh_chosen_kernels()->logits->log_sum_exp(x, r->experts);
    for (int e = 0; e < r->experts; e++)
        x[e] = r->sigmoid ? 1 / (1 + expf(-x[e])) : expf((float)(x[e] - total));
}

/* Marks and returns the first greatest value that is not marked yet. NaN counts as greatest, so
 * that it reaches the output. */
static int take_best(const float *values, bool *marked, int count) {
    int best = -1;
    for (int i = 0; i < count; i++)
        if (!marked[i] && (best < 0 || values[i] > values[best] || isnan(values[i]))) best = i;
    marked[best] = true;
    return best;
}

/* Marks the experts of all but the best groups. */
static void mask_other_groups(const wh_routing *r, const float *biased, bool *marked) {
    int size = r->experts / r->groups;
    float group_scores[WH_MAX_EXPERTS];
    bool is_top[WH_MAX_EXPERTS] = {false};
    for (int g = 0; g < r->groups; g++) {
        const float *own = biased + g * size;
        group_scores[g] = 0;
        for (int i = 0; i < r->group_top_k; i++)
            group_scores[g] += own[take_best(own, marked + g * size, size)];
    }
    for (int i = 0; i < r->top_groups; i++) take_best(group_scores, is_top, r->groups);
    for (int g = 0; g < r->groups; g++) memset(marked + g * size, !is_top[g], size);
}

void wh_route(const wh_routing *routing, float *logits, const float *bias,
              wh_expert_weight *choices) {
    float biased[WH_MAX_EXPERTS] = {0}, *scores = logits;
    bool marked[WH_MAX_EXPERTS] = {false};
    score(routing, scores);
    for (int e = 0; e < routing->experts; e++) biased[e] = bias ? scores[e] + bias[e] : scores[e];
    if (routing->top_groups < routing->groups) mask_other_groups(routing, biased, marked);

    float sum = 1e-20f; /* every score may have underflowed */
    for (int i = 0; i < routing->chosen; i++) {
        int expert = take_best(biased, marked, routing->experts);
        choices[i] = (wh_expert_weight){expert, scores[expert]};
        sum += scores[expert];
    }
    for (int i = 0; i < routing->chosen; i++)
        choices[i].weight = choices[i].weight / (routing->normalized ? sum : 1) * routing->scale;
}
