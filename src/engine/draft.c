/* Drafts from n-grams, and chooses how much of the drafts a pass checks. */
#include "engine/draft.h"

#include <stdlib.h>

#include "base/sizes.h"

#define LEAST_CHANCE 0.05 /* of a token that is worth considering */
#define COST_MARGIN 1.1   /* so that a doubtful draft is left out */

/* ---- N-grams ---- */

/* Brings the n-grams up to date. Every token of the answer shows whether they would have guessed
 * it, so their hit rates are known even while nothing is drafted. */
static wh_status read_new_tokens(wh_draft *draft, const wh_choice *choice) {
    wh_ngrams *ngrams = &draft->ngrams;
    while (ngrams->seen < choice->token_count) {
        if (ngrams->match_length && ngrams->seen >= choice->request->desc.prompt.count)
            wh_hit_rate_add(&draft->by_match[wh_size_class(ngrams->match_length)],
                            choice->tokens[ngrams->match_end] == choice->tokens[ngrams->seen]);
        wh_status status = wh_ngrams_add(ngrams, choice->tokens);
        if (status != WH_OK) wh_ngrams_free(ngrams);
        WH_TRY(status);
    }
    return WH_OK;
}

/* That a match of this length goes on for another token. The longer it is, the likelier. */
static double chance_after(const wh_draft *draft, int length) {
    length = (int)wh_min(length, WH_LONGEST_MATCH);
    return wh_hit_chance(draft->by_match[wh_size_class(length)], length / (length + 3.0));
}

static void draft_from_ngrams(wh_draft *draft, const wh_choice *choice) {
    if (read_new_tokens(draft, choice) != WH_OK || !draft->ngrams.match_length) return;
    for (double chance = 1; draft->count < draft->limit;) {
        chance *= chance_after(draft, draft->ngrams.match_length + draft->count);
        if (chance < LEAST_CHANCE) break;
        draft->chances[draft->count++] = chance;
    }
    wh_ngrams_continue(&draft->ngrams, choice->tokens, draft->count, draft->tokens);
}

/* ---- What pays ---- */

/* With even steps, a pass is saved only if every choice has its draft accepted that far. */
static void make_chances_joint(wh_engine *engine) {
    for (int i = 0; i < engine->info.draft; i++) {
        double joint = 1;
        WH_EACH_CHOICE (choice, &engine->running)
            joint *= i < choice->draft->count ? choice->draft->chances[i] : 0;
        WH_EACH_CHOICE (choice, &engine->running) choice->draft->chances[i] = joint;
    }
}

static int by_falling_value(const void *a, const void *b) {
    return (*(const double *)a < *(const double *)b) - (*(const double *)a > *(const double *)b);
}

/* The least chance of a token that is checked, for the most tokens in a given time. */
static double best_threshold(const wh_engine *engine) {
    const wh_draft_costs *costs = &engine->drafter->costs;
    double chances[WH_MAX_DRAFT_ROWS * WH_MAX_DRAFT];
    int count = 0;
    WH_EACH_CHOICE (choice, &engine->running)
        for (int i = 0; i < choice->draft->count; i++) chances[count++] = choice->draft->chances[i];
    qsort(chances, count, sizeof *chances, by_falling_value);

    double threshold = 2, best_speed = 1, tokens = engine->running_count;
    for (int rows = 1; rows <= wh_min(count, WH_MAX_DRAFT_ROWS); rows++) {
        tokens += chances[rows - 1];
        if (rows < count && chances[rows] == chances[rows - 1]) continue; /* all of them or none */
        double checking = COST_MARGIN * rows * wh_cost_of(costs, WH_CHECKING, rows);
        double speed = tokens / (engine->running_count + checking);
        if (speed <= best_speed) continue;
        best_speed = speed;
        threshold = chances[rows - 1];
    }
    return threshold;
}

static void keep_what_pays(wh_engine *engine) {
    if (!engine->info.uneven_steps) make_chances_joint(engine);
    double threshold = best_threshold(engine);
    WH_EACH_CHOICE (choice, &engine->running) {
        wh_draft *draft = choice->draft;
        while (draft->count && draft->chances[draft->count - 1] < threshold) draft->count--;
        engine->drafter->rows += draft->count;
    }
}

/* ---- A step's drafts ---- */

bool wh_any_is_ahead(const wh_engine *engine) {
    WH_EACH_CHOICE (choice, &engine->running)
        if (wh_is_ahead(choice)) return true;
    return false;
}

/* Whether the pass would have one row for each choice and no other. One with a prompt in it is
 * bound by arithmetic already. */
static bool only_decodes(wh_engine *engine, int64_t *keys) {
    WH_EACH_CHOICE (choice, &engine->running) {
        if (!choice->request->prompt_done || choice->token_count - choice->computed > 1 ||
            wh_is_ahead(choice))
            return false;
        if (!choice->draft) choice->draft = calloc(1, sizeof *choice->draft);
        if (!choice->draft) return false;
        *keys += choice->computed;
    }
    return true;
}

/* A draft stays within its page. It leaves out the answer's last token, which is never fed. */
static int limit_of(const wh_choice *choice) {
    const wh_request_desc *desc = &choice->request->desc;
    int in_page = WH_PAGE_TOKENS - 1 - choice->computed % WH_PAGE_TOKENS;
    int in_answer = desc->prompt.count + desc->max_tokens - 1 - choice->token_count;
    return (int)wh_min(choice->request->engine->info.draft, wh_min(in_page, in_answer));
}

void wh_drafts_propose(wh_engine *engine) {
    wh_drafter *drafter = engine->drafter;
    int choices = engine->running_count;
    int64_t keys = 0;
    drafter->timing = engine->info.draft > 0 && choices > 0 && choices <= WH_MAX_DRAFT_ROWS &&
                      only_decodes(engine, &keys);
    if (!drafter->timing || !wh_costs_begin_pass(&drafter->costs, choices, keys)) return;
    WH_EACH_CHOICE (choice, &engine->running) {
        choice->draft->limit = limit_of(choice);
        draft_from_ngrams(choice->draft, choice);
    }
    if (drafter->model && (engine->info.uneven_steps || choices == 1))
        wh_draft_model_propose(engine);
    keep_what_pays(engine);
}

bool wh_drafts_cancel(wh_engine *engine) {
    wh_drafter *drafter = engine->drafter;
    drafter->timing = false;
    if (!drafter->rows) return false;
    WH_EACH_CHOICE (choice, &engine->running) choice->draft->count = 0;
    drafter->rows = 0;
    return true;
}

void wh_drafts_checked(wh_engine *engine, double seconds) {
    wh_drafter *drafter = engine->drafter;
    if (drafter->timing) wh_costs_end_pass(&drafter->costs, drafter->rows, seconds);
    engine->stats.drafted_tokens += drafter->rows;
    drafter->timing = false;
    drafter->rows = 0;
}

void wh_draft_settle(wh_choice *choice) {
    wh_draft *draft = choice->draft;
    if (!draft || !draft->count) return;
    if (draft->accepted < draft->count &&
        draft->tokens[draft->accepted] == choice->tokens[choice->token_count - 1]) {
        draft->accepted++;
        choice->request->engine->stats.accepted_tokens++;
        return;
    }
    (void)wh_sequence_truncate(choice->sequence, choice->computed); /* within the latest append */
    draft->count = draft->accepted = 0;
}

void wh_draft_destroy(wh_draft *draft) {
    if (!draft) return;
    wh_ngrams_free(&draft->ngrams);
    wh_sequence_release(draft->guesses.sequence);
    free(draft);
}
