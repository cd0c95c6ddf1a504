/* Decides which choices run, by these rules:
 *
 * 1. Waiting choices start oldest first, each only if all that run then have room for 64 more
 * steps.
 * 2. One request may run at most max_running / 8 choices while others wait, and only one once it
 * has found the pool full. Any more are surplus. Requests submitted together count as one.
 * 3. A shorter choice may pass one that waits for room.
 * 4. A waiting choice preempts surplus ones, and those that passed it, if that gives it room.
 * 5. If the pool fills even so, the youngest surplus choice is preempted, or else the youngest of
 *    all. So the oldest that runs always advances. */
#include "engine/schedule.h"

#include <string.h>

#include "base/sizes.h"
#include "cache/sequence.h"
#include "engine/prompt_snapshot.h"
#include "engine/request.h"

enum { MAX_SCORING_BYTES = 64 << 20 }; /* of the logits of one step's prompt rows */
enum { SHARES = 8 };
enum { MAX_PASSED = 256 }; /* the most waiting requests that a choice may pass */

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
    engine->room_changes += choice->sequence != NULL;
    engine->running_count -= choice->sequence != NULL;
    choice->request->allowance->running -= choice->sequence != NULL;
    wh_sequence_release(choice->sequence);
    choice->sequence = NULL;
}

/* ---- Preempting ---- */

int wh_schedule_limit(const wh_engine *engine) {
    return (int)wh_ceil_div(engine->info.max_running, SHARES);
}

static bool would_be_surplus(const wh_choice *choice) {
    return choice->request->allowance->running >= choice->request->allowance->limit;
}

/* A choice that has found no room is not tried again until something may have made some. */
static void block(wh_choice *choice) {
    choice->retry_at = choice->request->engine->room_changes + 1;
}

static bool is_blocked(const wh_choice *choice) {
    const wh_engine *engine = choice->request->engine;
    return engine->running_count > 0 && engine->room_changes < choice->retry_at;
}

/* Sets `yields` of the running choices that the newcomer may preempt, and counts them. */
static int mark_yielding(wh_engine *engine, const wh_choice *newcomer) {
    if (would_be_surplus(newcomer)) return 0;
    int count = 0;
    WH_EACH_CHOICE (choice, &engine->running) choice->request->allowance->counted = 0;
    WH_EACH_CHOICE (choice, &engine->running) {
        wh_allowance *allowance = choice->request->allowance;
        choice->yields = ++allowance->counted > allowance->limit ||
                         (choice->passed && is_older(newcomer, choice));
        count += choice->yields;
    }
    return count;
}

/* Preempts the youngest surplus choice, or else the youngest of all or of those that yield. */
static void preempt(wh_engine *engine, bool only_yielding) {
    wh_choice *victim = NULL, *surplus = NULL;
    WH_EACH_CHOICE (choice, &engine->running) {
        const wh_allowance *allowance = choice->request->allowance;
        if (only_yielding && !choice->yields) continue;
        victim = choice;
        if (allowance->running > allowance->limit) surplus = choice;
    }
    if (surplus) victim = surplus;
    if (!victim) return;
    wh_schedule_withdraw(victim);
    wh_schedule_wait(victim);
    block(victim);
    engine->stats.preemptions++;
}

void wh_schedule_preempt(wh_engine *engine) { preempt(engine, false); }

/* ---- Starting a choice ---- */

/* The tokens that a choice's sequence may have after its known ones and `steps` more. */
static int length_after(const wh_choice *choice, int64_t steps) {
    const wh_request_desc *desc = &choice->request->desc;
    int most = desc->prompt.count + (int)wh_max(desc->max_tokens - 1, 0); /* the last is not fed */
    return (int)wh_min(choice->token_count + steps, most);
}

/* Whether all could take a page's worth of steps beyond their prefills and the newcomer's. With
 * `preempting`, as if the choices that yield had given their pages back. */
static bool has_room(wh_engine *engine, const wh_choice *newcomer, wh_sequence *sequence,
                     bool preempting) {
    int64_t prefill = newcomer->token_count - wh_sequence_length(sequence);
    int chunk = engine->info.prefill_chunk, count = 0, staying = 0;
    WH_EACH_CHOICE (choice, &engine->running) {
        if (preempting && choice->yields) continue;
        prefill += choice->token_count - 1 - choice->held;
        staying++;
    }
    if (staying == 0) return true; /* the request was checked against the pool */
    WH_EACH_CHOICE (choice, &engine->running) {
        int length = length_after(choice, prefill / chunk + WH_PAGE_TOKENS);
        engine->sequences[count] = choice->sequence;
        engine->lengths[count++] = preempting && choice->yields ? 0 : length;
    }
    engine->sequences[count] = sequence;
    engine->lengths[count++] = length_after(newcomer, WH_PAGE_TOKENS);
    return wh_cache_can_hold(engine->sequences, engine->lengths, count, chunk);
}

/* Prompts that were submitted together are as far from their reply as one of their total length. */
static int64_t distance_from(const wh_choice *choice, int held) {
    const wh_request *request = choice->request;
    return (request->prompt_done ? choice->token_count : request->allowance->prompt_tokens) - held;
}

/* An answer's one new token is outside the budget for prefill, so no prompt can hold it up. */
static void reset_feed(wh_choice *choice) {
    choice->distance = distance_from(choice, choice->held);
    choice->feed = choice->token_count - choice->held == 1;
}

static void run(wh_engine *engine, wh_choice *choice, wh_sequence *sequence) {
    wh_schedule_withdraw(choice);
    choice->sequence = sequence;
    choice->held = wh_sequence_length(sequence);
    choice->indexed = 0;
    reset_feed(choice);
    insert_by_age(&engine->running, choice);
    engine->running_count++;
    choice->request->allowance->running++;
}

void wh_schedule_fork(wh_choice *choice, const wh_choice *sibling) {
    wh_engine *engine = choice->request->engine;
    wh_sequence *sequence = NULL;
    if (engine->running_count < engine->info.max_running &&
        wh_sequence_fork(sibling->sequence, &sequence) == WH_OK &&
        has_room(engine, choice, sequence, false)) {
        choice->passed = sibling->passed;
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
 * newcomer then waits to find it in the index, and that choice's prefill is as urgent as its own.
 */
static bool follow(wh_engine *engine, const wh_choice *newcomer, int held) {
    int end = (held / WH_PAGE_TOKENS + 1) * WH_PAGE_TOKENS;
    if (end > reusable(newcomer).count) return false;
    WH_EACH_CHOICE (other, &engine->running) {
        if (other->held >= end || other->token_count < end ||
            !start_alike(wh_choice_prompt(other, end), wh_choice_prompt(newcomer, end)))
            continue;
        other->distance = wh_min(other->distance, distance_from(newcomer, held));
        return true;
    }
    return false;
}

/* Runs the choice on *sequence, which it takes, or on what a snapshot adds to that. */
static wh_status start_from(wh_engine *engine, wh_choice *choice, wh_sequence **sequence) {
    wh_request *request = choice->request;
    if (engine->running_count == engine->info.max_running) return WH_FULL;
    if (!request->prompt_done) WH_TRY(wh_prompt_restore(request, request->scored - 1, sequence));
    if (!has_room(engine, choice, *sequence, false)) return WH_FULL;
    run(engine, choice, *sequence);
    *sequence = NULL;
    if (!request->prompt_done) request->reused = (int)wh_min(request->reused, choice->held);
    return WH_OK;
}

static wh_status start_or_preempt(wh_engine *engine, wh_choice *choice, wh_sequence **sequence) {
    wh_status status = start_from(engine, choice, sequence);
    int yielding = status == WH_FULL ? mark_yielding(engine, choice) : 0;
    if (yielding == 0 || !has_room(engine, choice, *sequence, true)) return status;
    for (; status == WH_FULL && yielding > 0; yielding--) {
        preempt(engine, true);
        status = start_from(engine, choice, sequence);
    }
    return status;
}

/* Afterwards the choice runs, follows another, is blocked, or has failed. */
static void try_to_start(wh_engine *engine, wh_choice *choice) {
    wh_prompt known = reusable(choice);
    wh_sequence *sequence = NULL;
    wh_status status = wh_prefix_find(engine->cache, &known, &sequence);
    if (status == WH_OK && !follow(engine, choice, wh_sequence_length(sequence)))
        status = start_or_preempt(engine, choice, &sequence);
    wh_sequence_release(sequence);
    if (status == WH_FULL && engine->running_count > 0) {
        block(choice);
        wh_allowance *allowance = choice->request->allowance;
        if (allowance->running > 0) allowance->limit = 1;
    } else if (status != WH_OK) {
        wh_request_end(choice->request, status);
    }
}

/* What a pass over the waiting list has left waiting so far. */
typedef struct scan {
    wh_link *last;
    int followers;
    int passed;                 /* requests that wait for room */
    const wh_allowance *latest; /* the last one's: its other choices wait behind it */
    int shortest;               /* the length that a choice must be under to pass them */
} scan;

static void consider(wh_engine *engine, wh_choice *choice, scan *s, bool with_surplus) {
    int length = length_after(choice, WH_PAGE_TOKENS);
    choice->passed = s->passed > 0;
    if (length < s->shortest && !is_blocked(choice)) try_to_start(engine, choice);
    /* A failure takes all of a request's choices out of the list, and `last` may be one. */
    if (choice->request->ended) *s = (scan){&engine->waiting, .shortest = INT32_MAX};
    if (choice->request->ended || choice->sequence) return;
    s->last = &choice->link;
    if (!with_surplus && would_be_surplus(choice)) return; /* its limit has just fallen */
    if (length < s->shortest && !is_blocked(choice)) {
        s->followers++;
        return;
    }
    s->passed++;
    s->latest = choice->request->allowance;
    s->shortest = (int)wh_min(s->shortest, length);
}

/* Starts waiting choices by age, and returns whether it came to their end. It goes past a limited
 * number of requests, so a step's work does not grow with the queue. */
static bool start_waiting(wh_engine *engine, bool with_surplus) {
    int most = engine->info.max_running;
    for (scan s = {&engine->waiting, .shortest = INT32_MAX}; s.last->next != &engine->waiting;) {
        wh_choice *choice = (wh_choice *)s.last->next;
        if (choice->request->allowance == s.latest || (!with_surplus && would_be_surplus(choice))) {
            s.last = &choice->link;
            continue;
        }
        if (engine->running_count == most && mark_yielding(engine, choice) == 0) return false;
        if (s.followers == most || s.passed > MAX_PASSED) return false;
        consider(engine, choice, &s, with_surplus);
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
    choice->request->engine->room_changes += choice->feed > 1;
}
