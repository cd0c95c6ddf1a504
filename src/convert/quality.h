/* Scoring models and caches against one reference, of which only the head's inputs are kept. So
 * two models that have the same head can be compared without both being in memory. */
#ifndef WH_CONVERT_QUALITY_H
#define WH_CONVERT_QUALITY_H

#include "convert/corpus.h"

typedef struct wh_quality {
    wh_type kv_type;
    size_t token_bytes; /* of the cache */
    double perplexity;
    double divergence;   /* the mean KL(reference || this), in nats */
    double decode_speed; /* tokens a second of one sequence, at the end of the first window */
} wh_quality;

/* Fill in the first three. The caller frees `reference`. */
typedef struct wh_judge {
    const wh_corpus *corpus;
    int threads;
    wh_watcher watcher;
    float *reference; /* [predicted tokens][hidden] */
} wh_judge;

/* Each token but a window's first. */
static inline int64_t wh_judge_tokens(const wh_judge *j) {
    return j->corpus->tokens - j->corpus->count;
}

/* Scores a loaded model with a cache of kv_type. The first to be scored becomes the reference. */
wh_status wh_judge_score(wh_judge *judge, const char *stage, const wh_model *model, wh_type kv_type,
                         wh_quality *quality);

#endif
