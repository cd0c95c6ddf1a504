/* Choosing the next token from a row of logits. */
#ifndef WH_ENGINE_SAMPLER_H
#define WH_ENGINE_SAMPLER_H

#include "writehead/base.h"

/* One request's settings and random numbers. */
typedef struct wh_sampler wh_sampler;

/* The order is temperature, top-k, top-p. Among equal logits the lower id ranks first. */
typedef struct wh_sampler_desc {
    int vocabulary;
    int top_k;           /* keep this many of the likeliest; 0: all */
    const bool *allowed; /* [vocabulary], kept until the sampler is destroyed; NULL: every id */
    double temperature;  /* 0: always the likeliest token */
    double top_p;        /* keep the fewest likeliest whose probabilities reach this; 0: 1 */
    uint64_t seed;
} wh_sampler_desc;

wh_status wh_sampler_create(const wh_sampler_desc *desc, wh_sampler **sampler);
void wh_sampler_destroy(wh_sampler *sampler);

/* Takes time in proportion to the vocabulary. Fails if a logit is NaN or +inf, or if all the
 * allowed ones are -inf. */
wh_status wh_sampler_pick(wh_sampler *sampler, const float *logits, int32_t *id);

#endif
