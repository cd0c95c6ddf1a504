/* A row of logits in order of rank, without sorting it. Among equals the lower id ranks first. */
#ifndef WH_ENGINE_RANKING_H
#define WH_ENGINE_RANKING_H

#include "kernels/rows.h"

typedef struct wh_candidate {
    float logit, weight;
    int32_t id;
} wh_candidate;

/* A token whose logit is -infinity has no rank. The highest logit must be finite. */
typedef struct wh_ranking {
    const wh_logit_kernels *kernels;
    int vocabulary;
    const float *logits, *weights; /* [vocabulary]; without weights, every token weighs 0 */
    float highest;
    wh_tally all; /* of the ranked tokens */

    int32_t *ids;             /* [vocabulary], scratch */
    wh_candidate *candidates; /* likewise */
} wh_ranking;

/* A start of the ranking. */
typedef struct wh_cut {
    wh_tally kept;
    int32_t last; /* the lowest-ranked of them */
} wh_cut;

/* The shortest start, of one token at least, that reaches a count or a weight of at most `all`'s.
 */
wh_cut wh_cut_at_count(const wh_ranking *ranking, int count);
wh_cut wh_cut_at_weight(const wh_ranking *ranking, double weight);

/* The first token. This needs neither `all` nor weights. */
int32_t wh_ranking_best(const wh_ranking *ranking);

/* Puts the first `count` tokens, or all if there are fewer, in `candidates`, in order. */
int wh_ranking_list(const wh_ranking *ranking, int count);

#endif
