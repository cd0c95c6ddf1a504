/* The kernels that a sampler runs over one row of logits, x[count]. */
#ifndef WH_KERNELS_LOGITS_H
#define WH_KERNELS_LOGITS_H

#include "writehead/base.h"

/* How many tokens a set has, and the sum of their weights. */
typedef struct wh_tally {
    int count;
    double weight;
} wh_tally;

typedef struct wh_logit_kernels {
    /* NaN if any is NaN. */
    float (*highest)(const float *x, int count);
    /* weights = e ^ ((x - highest) / temperature) */
    void (*weigh)(const float *x, int count, float highest, double temperature, float *weights);
    /* Of the tokens above `low`. Without weights, they weigh 0. */
    wh_tally (*tally)(const float *x, const float *weights, int count, float low);
    /* Lists the tokens above `low` and not above `high`, in order, and counts them. */
    int (*gather)(const float *x, int count, float low, float high, int32_t *ids);
} wh_logit_kernels;

#endif
