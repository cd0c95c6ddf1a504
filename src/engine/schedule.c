/* Pages go by age. A choice starts only when all that run have room to go on for a while, and when
 * the pool fills even so, the youngest makes way. So the oldest that runs always advances, and one
 * that was preempted does not come back only to be preempted again.
 *
 * A request's age holds only a few places. Its choices beyond those are surplus: they run on what
 * no other request wants, and make way first. */
#include "engine/schedule.h"

#include <string.h>

#include "base/sizes.h"
#include "cache/room.h"
#include "engine/prompt_snapshot.h"
#include "engine/request.h"

enum { MAX_SCORING_BYTES = 64 << 20 }; /* of the logits of one step's prompt rows */
enum { SHARES = 8 };                   /* a request's places are max_running over this */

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
    choice->request->running -= choice->sequence != NULL;
    wh_sequence_release(choice->sequence);
    choice->sequence = NULL;
}

static int places(const wh_engine *engine) {
    return (int)wh_ceil_div(engine->info.max_running, SHARES);
}

/* NULL if no request runs more choices than it has places. */
static wh_choice *youngest_surplus(wh_engine *engine) {
    for (wh_link *link = engine->running.previous; link != &engine->running; link = link->previous)
        if (((wh_choice *)link)->request->running > places(engine)) return (wh_choice *)link;
    return NULL;
}

void wh_schedule_preempt(wh_engine *engine) {
    wh_choice *youngest = youngest_surplus(engine);
    if (!youngest) youngest = (wh_choice *)engine->running.previous;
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

/* Whether all could take a page's worth of steps beyond their prefills and the newcomer's. */
static bool has_room(wh_engine *engine, const wh_choice *newcomer, wh_sequence *sequence) {
    if (engine->running_count == 0) return true; /* the request was checked against the pool */
    int64_t prefill = newcomer->token_count - wh_sequence_length(sequence);
    WH_EACH_CHOICE (choice, &engine->running) prefill += choice->token_count - 1 - choice->held;
    int chunk = engine->info.prefill_chunk, count = 0;
    WH_EACH_CHOICE (choice, &engine->running) {
        engine->sequences[count] = choice->sequence;
        engine->lengths[count++] = length_after(choice, prefill / chunk + WH_PAGE_TOKENS);
    }
    engine->sequences[count] = sequence;
    engine->lengths[count++] = length_after(newcomer, WH_PAGE_TOKENS);
    return wh_cache_has_room(engine->sequences, engine->lengths, count, chunk);
}

/* An answer's one new token is outside the budget for prefill, so no prompt can hold it up. */
static void reset_feed(wh_choice *choice) {
    choice->distance = choice->token_count - choice->held;
    choice->feed = choice->distance == 1;
}

static void run(wh_engine *engine, wh_choice *choice, wh_sequence *sequence) {
    wh_schedule_withdraw(choice);
    choice->sequence = sequence;
    choice->held = wh_sequence_length(sequence);
    choice->indexed = 0;
    reset_feed(choice);
    insert_by_age(&engine->running, choice);
    engine->running_count++;
    choice->request->running++;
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

static bool start_alike(wh_prompt a, wh_prompt b) {
    return a.salt_bytes == b.salt_bytes &&
           (a.salt_bytes == 0 || memcmp(a.salt, b.salt, a.salt_bytes) == 0) &&
           memcmp(a.tokens, b.tokens, a.count * sizeof *a.tokens) == 0;
}

/* Of a choice's tokens, those that it may find rather than compute, but for the last. A row whose
 * logits are still wanted has to be computed. */
static wh_prompt reusable(const wh_choice *choice) {
    const wh_request *request = choice->request;
    return wh_choice_prompt(choice, request->prompt_done ? choice->token_count : request->scored);
}

/* Whether a running choice has yet to compute the page that follows a newcomer's `held` tokens. The
 * newcomer then waits to find it in the index, and lends that choice its claim to prefill. */
static bool follow(wh_engine *engine, const wh_choice *newcomer, int held) {
    int end = (held / WH_PAGE_TOKENS + 1) * WH_PAGE_TOKENS;
    if (end > reusable(newcomer).count) return false;
    WH_EACH_CHOICE (other, &engine->running) {
        if (other->held >= end || other->token_count < end ||
            !start_alike(wh_choice_prompt(other, end), wh_choice_prompt(newcomer, end)))
            continue;
        other->distance = (int)wh_min(other->distance, newcomer->token_count - held);
        return true;
    }
    return false;
}

/* Runs the choice on *sequence, which it takes, or on what a snapshot adds to that. */
static wh_status start_from(wh_engine *engine, wh_choice *choice, wh_sequence **sequence) {
    wh_request *request = choice->request;
    if (engine->running_count == engine->info.max_running) return WH_FULL;
    if (!request->prompt_done) WH_TRY(wh_prompt_restore(request, request->scored - 1, sequence));
    if (!has_room(engine, choice, *sequence)) return WH_FULL;
    run(engine, choice, *sequence);
    *sequence = NULL;
    if (!request->prompt_done) request->reused = (int)wh_min(request->reused, choice->held);
    return WH_OK;
}

static bool would_be_surplus(const wh_choice *choice) {
    return choice->request->running >= places(choice->request->engine);
}

static wh_status push_in(wh_engine *engine, wh_choice *choice, wh_sequence **sequence) {
    wh_status status;
    while ((status = start_from(engine, choice, sequence)) == WH_FULL &&
           !would_be_surplus(choice) && youngest_surplus(engine))
        wh_schedule_preempt(engine);
    return status;
}

/* Afterwards the choice runs, follows another, is blocked, or has failed. */
static void try_to_start(wh_engine *engine, wh_choice *choice) {
    wh_prompt known = reusable(choice);
    wh_sequence *sequence = NULL;
    wh_status status = wh_prefix_find(engine->cache, &known, &sequence);
    if (status == WH_OK && !follow(engine, choice, wh_sequence_length(sequence)))
        status = push_in(engine, choice, &sequence);
    wh_sequence_release(sequence);
    if (status == WH_FULL && engine->running_count > 0) engine->blocked = choice;
    else if (status != WH_OK) wh_request_end(choice->request, status);
}

/* Starts waiting choices by age, and returns whether it came to their end. Only so many that follow
 * another may be passed, and few requests can have a surplus, which bounds a step's work. */
static bool start_waiting(wh_engine *engine, bool with_surplus) {
    int most = engine->info.max_running, followers = 0;
    for (wh_link *last_passed = &engine->waiting; last_passed->next != &engine->waiting;) {
        wh_choice *choice = (wh_choice *)last_passed->next;
        if (!with_surplus && would_be_surplus(choice)) {
            last_passed = &choice->link;
            continue;
        }
        bool full = engine->running_count == most && (with_surplus || !youngest_surplus(engine));
        if (full || followers == most) return false;
        if (choice != engine->blocked) try_to_start(engine, choice);
        if (choice == engine->blocked) return false;
        /* A failure takes all of a request's choices out of the list, passed ones too. */
        if (choice->request->ended) last_passed = &engine->waiting;
        else if (!choice->sequence) last_passed = &choice->link, followers++;
    }
    return true;
}

/* ---- Sharing a step's prefill ---- */

typedef struct budget {
    int tokens, scored_tokens;
} budget;

static bool is_scoring(const wh_choice *choice) {
    return choice->request->scored < choice->request->desc.prompt.count;
}

/* How many more tokens the choice can take from the budget. */
static int appetite(const wh_choice *choice, budget limit) {
    int64_t most = wh_min(choice->token_count - choice->held - choice->feed, limit.tokens);
    return (int)(is_scoring(choice) ? wh_min(most, limit.scored_tokens) : most);
}

static void grant(wh_choice *choice, int tokens, budget *left) {
    choice->feed += tokens;
    left->tokens -= tokens;
    if (is_scoring(choice)) left->scored_tokens -= tokens;
}

static wh_choice *nearest_to_a_token(wh_engine *engine, budget left) {
    wh_choice *nearest = NULL;
    WH_EACH_CHOICE (choice, &engine->running)
        if (appetite(choice, left) > 0 && (!nearest || choice->distance < nearest->distance))
            nearest = choice;
    return nearest;
}

/* Half goes to the oldest prefill, so that none starves, and the rest to the shortest. Prompts of
 * one length thus go in turn, where equal shares would make them all as late as the last. */
static void share_prefill(wh_engine *engine) {
    int64_t row_bytes = engine->model_info->vocabulary * (int64_t)sizeof(float);
    budget left = {engine->info.prefill_chunk, (int)wh_max(1, MAX_SCORING_BYTES / row_bytes)};
    budget half = {(left.tokens + 1) / 2, (left.scored_tokens + 1) / 2};
    WH_EACH_CHOICE (choice, &engine->running) {
        if (choice->feed) continue;
        grant(choice, appetite(choice, half), &left);
        break;
    }
    for (wh_choice *next; (next = nearest_to_a_token(engine, left));)
        grant(next, appetite(next, left), &left);
}

void wh_schedule_step(wh_engine *engine) {
    WH_EACH_CHOICE (choice, &engine->running) reset_feed(choice);
    if (start_waiting(engine, false)) start_waiting(engine, true);
    share_prefill(engine);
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
