/* How well rows of logits predict a text, and how far they are from a reference's. */
#ifndef WH_EVAL_SCORE_H
#define WH_EVAL_SCORE_H

#include "base/error.h"

typedef struct wh_predictions {
    int rows, vocabulary;
    const int32_t *ids;     /* [rows]: the tokens that came */
    const float *logits;    /* [rows][vocabulary] */
    const float *reference; /* the same, or NULL */
} wh_predictions;

/* Sums over the tokens, in nats. */
typedef struct wh_scores {
    int64_t tokens;
    double loss, reference_loss; /* negative log-probabilities */
    double divergence;           /* KL(reference || logits) */
} wh_scores;

/* Adds the rows in order, so the bits depend neither on the threads nor on how a text is cut up. */
wh_status wh_score_predictions(const wh_predictions *p, int threads, wh_scores *sums);

#endif
