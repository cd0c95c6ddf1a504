/* Choosing the next token from a row of logits, and scoring tokens under it. */
#ifndef WH_ENGINE_SAMPLER_H
#define WH_ENGINE_SAMPLER_H

#include "engine/history.h"

/* One thread's working memory. Every call takes time in proportion to the vocabulary. */
typedef struct wh_sampler wh_sampler;

wh_status wh_sampler_create(int vocabulary, wh_sampler **sampler);
void wh_sampler_destroy(wh_sampler *sampler);

wh_status wh_sampling_check(const wh_sampling *sampling, int vocabulary);

/* What to tell the user about a logit that is NaN or infinite. */
#define WH_NOT_FINITE_CAUSES "the weights are broken, or f16 overflowed (try f32 weights and cache)"

/* Works out the next token's distribution. Fails if a logit is NaN or +infinity, or if all are
 * -infinity. logits[vocabulary] must stay as they are for as long as tokens are drawn. */
wh_status wh_sampler_prepare(wh_sampler *sampler, const wh_sampling *sampling,
                             const wh_history *history, const float *logits);

/* A token from that distribution. Each choice has its own `random`. */
int32_t wh_sampler_draw(const wh_sampler *sampler, uint64_t *random);

/* The log of the sum of e ^ logit. */
double wh_sampler_log_total(const wh_sampler *sampler, const float *logits);

/* Writes the `count` likeliest tokens to top, or as many as have a finite logit, and counts them.
 * log_total must be finite. This undoes wh_sampler_prepare. */
int wh_sampler_top(wh_sampler *sampler, const float *logits, double log_total, int count,
                   wh_logprob *top);

#endif
