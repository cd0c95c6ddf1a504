/* What drafting costs on this machine, as the engine learns it by timing its own passes.
 *
 * The unit is the time of one token in a plain pass: one that only decodes, without drafts. So a
 * plain pass over n choices costs n. Each timing is compared with a recent plain pass over the same
 * choices, which cancels the context's length and the machine's changing speed. */
#ifndef WH_ENGINE_DRAFT_COSTS_H
#define WH_ENGINE_DRAFT_COSTS_H

#include <stdbool.h>
#include <stdint.h>

/* The most drafted tokens in a pass, and the most choices in a pass that has any. */
enum { WH_MAX_DRAFT_ROWS = 64 };

/* Counts up to that are classed by their power of two. */
enum { WH_SIZE_CLASSES = 7 };

static inline int wh_size_class(int count) { return 31 - __builtin_clz(count); }

typedef enum wh_draft_work {
    WH_CHECKING,      /* a drafted token's row in the model's pass */
    WH_GUESSING,      /* a choice's share of one pass of the draft model */
    WH_DRAFT_PREFILL, /* a token that the draft model has to catch up on */
    WH_DRAFT_WORKS,
} wh_draft_work;

typedef struct wh_learned_cost {
    double value;
    int64_t measured_at; /* a count of passes; 0: never */
} wh_learned_cost;

/* A zeroed struct knows nothing. */
typedef struct wh_draft_costs {
    int64_t passes;
    int choices; /* of the coming pass */

    /* The plain pass that timings are compared with. */
    wh_learned_cost plain_seconds; /* for each of its tokens */
    int64_t plain_keys;

    wh_learned_cost costs[WH_SIZE_CLASSES][WH_DRAFT_WORKS]
                         [WH_SIZE_CLASSES]; /* [choices][][count] */
} wh_draft_costs;

/* Announces a pass that decodes this many choices, whose lengths add up to `keys`. False if it has
 * to be plain, since no recent plain pass was like it. */
bool wh_costs_begin_pass(wh_draft_costs *costs, int choices, int64_t keys);

/* Takes in the time of that pass, which checked this many drafted tokens. */
void wh_costs_end_pass(wh_draft_costs *costs, int drafted, double seconds);

/* Takes in the time of `count` pieces of work, which were done together for that pass. */
void wh_costs_record(wh_draft_costs *costs, wh_draft_work work, int count, double seconds);

/* The expected cost of each of `count` pieces, at least 1, that are done together. */
double wh_cost_of(const wh_draft_costs *costs, wh_draft_work work, int count);

#endif
