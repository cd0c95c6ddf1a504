/* First come, first served. A choice starts only when all that run have room to go on for a while,
 * and when the pool fills even so, the youngest makes way. So the oldest that runs always advances,
 * and one that was preempted does not come back only to be preempted again. */
#include "engine/schedule.h"

#include <string.h>

#include "base/sizes.h"
#include "cache/room.h"
#include "engine/prompt_snapshot.h"
#include "engine/request.h"

enum { MAX_SCORING_BYTES = 64 << 20 }; /* of the logits of one step's prompt rows */

/* ---- The lists ---- */

static bool is_older(const wh_choice *a, const wh_choice *b) {
    return a->request == b->request ? a->index < b->index
                                    : a->request->arrival < b->request->arrival;
}

/* A new choice belongs at the end of a long list, and any other near its start. */
static void insert_by_age(wh_link *list, wh_choice *choice) {
    wh_link *next = list;
    if (list->previous != list && is_older(choice, (wh_choice *)list->previous))
        for (next = list->next; is_older((wh_choice *)next, choice);) next = next->next;
    wh_list_append(next, &choice->link);
}

void wh_schedule_wait(wh_choice *choice) {
    insert_by_age(&choice->request->engine->waiting, choice);
}

void wh_schedule_withdraw(wh_choice *choice) {
    wh_engine *engine = choice->request->engine;
    if (choice->link.next) wh_list_remove(&choice->link);
    choice->link = (wh_link){0};
    if (choice->sequence || engine->blocked == choice) engine->blocked = NULL;
    engine->running_count -= choice->sequence != NULL;
    wh_sequence_release(choice->sequence);
    choice->sequence = NULL;
}

void wh_schedule_preempt(wh_engine *engine) {
    wh_choice *youngest = (wh_choice *)engine->running.previous;
    wh_schedule_withdraw(youngest);
    wh_schedule_wait(youngest);
    engine->blocked = youngest;
    engine->stats.preemptions++;
}

/* ---- Starting a choice ---- */

/* The tokens that a choice's sequence may have after its known ones and `steps` more. */
static int length_after(const wh_choice *choice, int64_t steps) {
    const wh_request_desc *desc = &choice->request->desc;
    int most = desc->prompt.count + (int)wh_max(desc->max_tokens - 1, 0); /* the last is not fed */
    return (int)wh_min(choice->token_count + steps, most);
}

/* Whether all could take a page's worth of steps beyond the newcomer's prefill. */
static bool has_room(wh_engine *engine, const wh_choice *newcomer, wh_sequence *sequence) {
    if (engine->running_count == 0) return true; /* the request was checked against the pool */
    int chunk = engine->info.prefill_chunk, count = 0;
    int64_t prefill_steps = (newcomer->token_count - wh_sequence_length(sequence)) / chunk;
    WH_EACH_CHOICE (choice, &engine->running) {
        engine->sequences[count] = choice->sequence;
        engine->lengths[count++] = length_after(choice, prefill_steps + WH_PAGE_TOKENS);
    }
    engine->sequences[count] = sequence;
    engine->lengths[count++] = length_after(newcomer, WH_PAGE_TOKENS);
    return wh_cache_has_room(engine->sequences, engine->lengths, count, chunk);
}

static void run(wh_engine *engine, wh_choice *choice, wh_sequence *sequence) {
    wh_schedule_withdraw(choice);
    choice->sequence = sequence;
    choice->held = wh_sequence_length(sequence);
    choice->indexed = choice->feed = 0;
    insert_by_age(&engine->running, choice);
    engine->running_count++;
}

void wh_schedule_fork(wh_choice *choice, const wh_choice *sibling) {
    wh_engine *engine = choice->request->engine;
    wh_sequence *sequence = NULL;
    if (engine->running_count < engine->info.max_running &&
        wh_sequence_fork(sibling->sequence, &sequence) == WH_OK &&
        has_room(engine, choice, sequence)) {
        run(engine, choice, sequence);
        return;
    }
    wh_sequence_release(sequence);
    wh_schedule_wait(choice);
}

/* A sequence with all of the choice's tokens that need no computing. The caller releases it, even
 * after a failure. A row whose logits are still wanted has to be computed. */
static wh_status find_start(wh_engine *engine, const wh_choice *choice, wh_sequence **sequence) {
    const wh_request *request = choice->request;
    wh_prompt known =
        wh_choice_prompt(choice, request->prompt_done ? choice->token_count : request->scored);
    WH_TRY(wh_prefix_find(engine->cache, &known, sequence));
    return request->prompt_done ? WH_OK : wh_prompt_restore(request, known.count - 1, sequence);
}

static bool start_alike(wh_prompt a, wh_prompt b) {
    return a.salt_bytes == b.salt_bytes &&
           (a.salt_bytes == 0 || memcmp(a.salt, b.salt, a.salt_bytes) == 0) &&
           memcmp(a.tokens, b.tokens, a.count * sizeof *a.tokens) == 0;
}

/* Whether this step computes the page that follows a newcomer's `held` tokens for another choice.
 * After one step's wait, the newcomer will find it in the index. */
static bool is_being_computed(wh_engine *engine, const wh_choice *newcomer, int held) {
    const wh_request *request = newcomer->request;
    int end = (held / WH_PAGE_TOKENS + 1) * WH_PAGE_TOKENS;
    if (end > (request->prompt_done ? newcomer->token_count : request->scored)) return false;
    WH_EACH_CHOICE (other, &engine->running)
        if (other->held < end && end <= other->held + other->feed &&
            start_alike(wh_choice_prompt(other, end), wh_choice_prompt(newcomer, end)))
            return true;
    return false;
}

/* False if the choice has to wait. It may have failed instead of starting. */
static bool start(wh_engine *engine, wh_choice *choice) {
    wh_request *request = choice->request;
    wh_sequence *sequence = NULL;
    wh_status status = find_start(engine, choice, &sequence);
    bool full = status == WH_OK ? !has_room(engine, choice, sequence)
                                : status == WH_FULL && engine->running_count > 0;
    if (status == WH_OK && !full &&
        !is_being_computed(engine, choice, wh_sequence_length(sequence))) {
        run(engine, choice, sequence);
        if (!request->prompt_done) request->reused = (int)wh_min(request->reused, choice->held);
        return true;
    }
    wh_sequence_release(sequence);
    if (full) engine->blocked = choice;
    else if (status != WH_OK) wh_request_end(request, status);
    return request->ended;
}

/* ---- A step ---- */

/* What is left for prefill in one step. */
typedef struct budget {
    int tokens, scored_tokens;
} budget;

/* A choice's one new token is outside the budget, so no prompt can hold up an answer. A prefill
 * that is left unfinished closes the budget, so there is at most one, and every choice gets a
 * token. */
static void set_feed(wh_choice *choice, budget *left) {
    const wh_request *request = choice->request;
    choice->feed = choice->token_count - choice->held;
    if (choice->feed == 1) return;
    choice->feed = (int)wh_min(choice->feed, left->tokens);
    if (request->scored < request->desc.prompt.count) {
        choice->feed = (int)wh_min(choice->feed, left->scored_tokens);
        left->scored_tokens -= choice->feed;
    }
    bool unfinished = choice->held + choice->feed < choice->token_count;
    left->tokens = unfinished ? 0 : left->tokens - choice->feed;
}

void wh_schedule_step(wh_engine *engine) {
    int64_t row_bytes = engine->model_info->vocabulary * (int64_t)sizeof(float);
    budget left = {engine->info.prefill_chunk, (int)wh_max(1, MAX_SCORING_BYTES / row_bytes)};
    WH_EACH_CHOICE (choice, &engine->running) set_feed(choice, &left);

    while (left.tokens > 0 && left.scored_tokens > 0 &&
           engine->running_count < engine->info.max_running) {
        wh_choice *next = wh_list_first(&engine->waiting);
        if (!next || next == engine->blocked || !start(engine, next)) break;
        if (next->sequence) set_feed(next, &left);
    }
}

void wh_schedule_advance(wh_choice *choice) {
    choice->held += choice->feed;
    if (choice->held / WH_PAGE_TOKENS == choice->indexed) return;
    /* A failure loses nothing but the chance of a hit. */
    wh_prompt fed = wh_choice_prompt(choice, choice->held);
    wh_prefix_insert(choice->sequence, &fed);
    choice->indexed = choice->held / WH_PAGE_TOKENS;
    /* The new pages may be what a blocked choice starts with, or may have replaced copies. */
    if (choice->feed > 1) choice->request->engine->blocked = NULL;
}
