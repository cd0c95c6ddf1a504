/* Speculative decoding. A draft is a guess at a choice's next tokens, and rides in the same pass as
 * its last one. That gives rows of logits for positions that the choice has not reached. It is then
 * "ahead": its next steps sample from those rows, and need no pass, for as long as each sample
 * equals the draft. A row's bits do not depend on the pass, so this is plain decoding exactly.
 *
 * A draft ends with the page that the choice's last token goes into. So it takes no page, moves no
 * window, and cannot cause a preemption or an eviction. */
#ifndef WH_ENGINE_DRAFT_H
#define WH_ENGINE_DRAFT_H

#include "engine/draft_costs.h"
#include "engine/ngrams.h"
#include "engine/state.h"

/* How often guesses of one kind have been right lately. A zeroed struct has seen none. */
typedef struct wh_hit_rate {
    float hits, tries;
} wh_hit_rate;

static inline void wh_hit_rate_fade(wh_hit_rate *rate, float factor) {
    *rate = (wh_hit_rate){rate->hits * factor, rate->tries * factor};
}

static inline void wh_hit_rate_add(wh_hit_rate *rate, bool hit) {
    wh_hit_rate_fade(rate, 63.F / 64);
    *rate = (wh_hit_rate){rate->hits + (float)hit, rate->tries + 1};
}

/* The chance of the next hit. `prior` is what to expect of it before any tries. */
static inline double wh_hit_chance(wh_hit_rate rate, double prior) {
    enum { PRIOR_TRIES = 6 };
    return (rate.hits + PRIOR_TRIES * prior) / (rate.tries + PRIOR_TRIES);
}

enum { WH_CONFIDENCE_CLASSES = 5 };

/* What the draft model holds for one choice. */
typedef struct wh_guesses {
    wh_sequence *sequence; /* the choice's tokens, and then all its guesses but the last */
    int position, count;   /* of the latest guesses, which may not all have been drafted */
    int32_t tokens[WH_MAX_DRAFT];
    int classes[WH_MAX_DRAFT]; /* how sure the draft model was of each */
    uint64_t random;           /* the choice's stream, as it will be at the next guess */
    double prior;              /* of `rate`; 0 until the choice has first been considered */
    wh_hit_rate rate, by_class[WH_CONFIDENCE_CLASSES];
    double missed; /* the tokens that it might have gained since it fell behind */
    bool given_up;
} wh_guesses;

/* A running choice's. */
struct wh_draft {
    int32_t tokens[WH_MAX_DRAFT];
    double chances[WH_MAX_DRAFT]; /* that a token is accepted, and so all before it */
    int count, accepted;
    int limit;     /* the most that it may have in this step */
    float *logits; /* [count][vocabulary]: for the token after each; in the drafter's memory */

    wh_ngrams ngrams;
    wh_hit_rate by_match[WH_SIZE_CLASSES]; /* by the length of the match */
    wh_guesses guesses;
};

/* An engine's. */
struct wh_drafter {
    wh_draft_costs costs;
    bool timing;      /* whether `costs` expects the time of this step's pass */
    int rows;         /* drafted for this step's pass */
    wh_buffer logits; /* of the latest pass with drafts. None follows while a choice is ahead. */

    /* With a draft model. */
    const wh_model *model;
    wh_cache *cache;
    int context; /* the most tokens in one of its sequences */
    wh_pass *pass;
    wh_buffer model_logits;
    wh_hit_rate model_rate; /* over all choices */
};

static inline bool wh_is_ahead(const wh_choice *choice) {
    return choice->draft && choice->draft->accepted > 0;
}

/* The tokens that this step's pass has to check. */
static inline int wh_drafted(const wh_choice *choice) {
    return choice->draft && !choice->draft->accepted ? choice->draft->count : 0;
}

/* ---- draft.c ---- */

bool wh_any_is_ahead(const wh_engine *engine);

/* Once a step is scheduled, gives its choices the drafts that are expected to pay. A lack of memory
 * only leaves a choice without one. */
void wh_drafts_propose(wh_engine *engine);

/* Takes this step's drafts back before they are checked, and returns whether there were any. */
bool wh_drafts_cancel(wh_engine *engine);

/* Records a pass that succeeded. */
void wh_drafts_checked(wh_engine *engine, double seconds);

/* Compares the token that the choice has just been given with its draft. Afterwards the choice is
 * ahead, or its sequence has no drafted token left. */
void wh_draft_settle(wh_choice *choice);

void wh_draft_destroy(wh_draft *draft);

/* ---- draft_model.c ---- */

/* Replaces the drafts of those choices for which the draft model is expected to do better. */
void wh_draft_model_propose(wh_engine *engine);

#endif
