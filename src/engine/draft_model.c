/* Drafts with a smaller model, which has a cache of its own. It reads a choice's tokens only once
 * drafting for that choice is expected to pay. No failure here reaches a request. */
#include <math.h>
#include <string.h>

#include "base/clock.h"
#include "base/sizes.h"
#include "engine/draft.h"

enum { MAX_BEHIND = 8 }; /* tokens that a choice may bring to the pass that makes its first guess */

/* The choices that are guessed for in one pass. */
typedef struct guess_batch {
    wh_engine *engine;
    wh_choice *choices[WH_MAX_DRAFT_ROWS];
    int count;
} guess_batch;

static double hit_chance(const wh_guesses *g) { return wh_hit_chance(g->rate, g->prior); }

/* After a failure, such as a full pool. Trying again would only make choices evict each other. */
static void give_up(wh_guesses *g) {
    wh_sequence_release(g->sequence);
    *g = (wh_guesses){.given_up = true};
}

/* ---- Keeping up with a choice ---- */

/* A new choice starts from the engine's hit rate, which fades so that a poor one is not final. */
static void set_prior(wh_drafter *drafter, wh_guesses *g) {
    if (g->prior > 0) return;
    wh_hit_rate_fade(&drafter->model_rate, 0.75F);
    g->prior = wh_hit_chance(drafter->model_rate, 0.75);
}

/* Learns from the latest guesses, and takes the wrong ones out of the sequence. */
static void review(wh_drafter *drafter, const wh_choice *choice) {
    wh_guesses *g = &choice->draft->guesses;
    if (!g->count) return;
    int right = 0;
    for (; right < g->count && g->position + right < choice->token_count; right++) {
        bool hit = g->tokens[right] == choice->tokens[g->position + right];
        wh_hit_rate_add(&g->by_class[g->classes[right]], hit);
        wh_hit_rate_add(&g->rate, hit);
        wh_hit_rate_add(&drafter->model_rate, hit);
        if (!hit) break;
    }
    int kept = (int)wh_min(g->position + wh_min(right, g->count - 1), choice->computed);
    if (wh_sequence_truncate(g->sequence, kept) != WH_OK) give_up(g);
    g->count = 0;
}

/* Offers the sequence's pages, which hold no guess, to later prompts. */
static void index_pages(const wh_choice *choice) {
    wh_sequence *sequence = choice->draft->guesses.sequence;
    wh_prompt fed = wh_choice_prompt(choice, wh_sequence_length(sequence));
    wh_prefix_insert(sequence, &fed);
}

/* The tokens before the choice's last that the draft model has yet to read. */
static int tokens_behind(const wh_choice *choice) {
    return choice->computed - wh_sequence_length(choice->draft->guesses.sequence);
}

static bool prefill(wh_engine *engine, const wh_choice *choice, int32_t count) {
    wh_drafter *drafter = engine->drafter;
    wh_guesses *g = &choice->draft->guesses;
    wh_batch batch = {1, &g->sequence, &count, choice->tokens + wh_sequence_length(g->sequence),
                      .threads = engine->info.threads};
    double start = wh_seconds();
    if (wh_model_forward(drafter->model, drafter->pass, &batch) != WH_OK) return false;
    wh_costs_record(&drafter->costs, WH_DRAFT_PREFILL, count, wh_seconds() - start);
    index_pages(choice);
    return true;
}

/* Whether the draft model is ready to guess for the choice. If it is behind, it reads on as far as
 * the step's `budget` of tokens allows, provided that `gain` for each token to come repays that. */
static bool catch_up(wh_engine *engine, const wh_choice *choice, double gain, int *budget) {
    wh_guesses *g = &choice->draft->guesses;
    wh_prompt known = wh_choice_prompt(choice, choice->token_count);
    if (!g->sequence && wh_prefix_find(engine->drafter->cache, &known, &g->sequence) != WH_OK)
        return false;
    index_pages(choice);
    int behind = tokens_behind(choice), count = (int)wh_min(behind, *budget);
    if (behind <= MAX_BEHIND) return true;
    if (count == 0) return false;

    /* The answer may soon end, or be left to the n-grams. So this waits until it has missed half of
     * what catching up costs. */
    const wh_request_desc *desc = &choice->request->desc;
    int most_to_come = desc->prompt.count + desc->max_tokens - choice->token_count;
    double cost = behind * wh_cost_of(&engine->drafter->costs, WH_DRAFT_PREFILL, count);
    g->missed += gain;
    if (cost > 2 * g->missed || cost > gain * most_to_come) return false;
    *budget -= count;
    if (prefill(engine, choice, count)) return tokens_behind(choice) <= MAX_BEHIND;
    give_up(g);
    return false;
}

/* ---- Guessing ---- */

/* Feeds each choice's unread tokens, or its latest guess, and gives a row of logits for each. */
static wh_status forward(const guess_batch *b) {
    wh_drafter *drafter = b->engine->drafter;
    wh_sequence *sequences[WH_MAX_DRAFT_ROWS];
    int32_t counts[WH_MAX_DRAFT_ROWS], last_rows[WH_MAX_DRAFT_ROWS];
    int32_t ids[WH_MAX_DRAFT_ROWS * (MAX_BEHIND + 1)];
    for (int i = 0, rows = 0; i < b->count; i++) {
        const wh_choice *choice = b->choices[i];
        const wh_guesses *g = &choice->draft->guesses;
        sequences[i] = g->sequence;
        counts[i] = g->count ? 1 : tokens_behind(choice) + 1;
        const int32_t *end = g->count ? g->tokens + g->count : choice->tokens + choice->token_count;
        memcpy(ids + rows, end - counts[i], counts[i] * sizeof *ids);
        rows += counts[i];
        last_rows[i] = rows - 1;
    }
    size_t bytes = b->count * sizeof(float) * b->engine->model_info->vocabulary;
    WH_TRY(wh_buffer_reserve(&drafter->model_logits, bytes, "the draft model's logits"));
    wh_batch batch = {b->count,
                      sequences,
                      counts,
                      ids,
                      b->count,
                      last_rows,
                      drafter->model_logits.data,
                      b->engine->info.threads};
    return wh_model_forward(drafter->model, drafter->pass, &batch);
}

/* Samples as the choice will, with the random number that it will use, so that two models that
 * agree on the distribution agree on the token. Logits that are not finite give a hopeless guess.
 */
static void guess(const wh_choice *choice, const float *logits) {
    wh_sampler *sampler = choice->request->engine->samplers[0];
    wh_draft *draft = choice->draft;
    wh_guesses *g = &draft->guesses;
    int at = g->count++;
    if (at == 0) {
        g->position = choice->token_count;
        g->random = choice->random;
        g->missed = 0;
    }
    bool usable = wh_sampler_prepare(sampler, &choice->request->desc.sampling, &choice->history,
                                     logits) == WH_OK;
    int32_t id = usable ? wh_sampler_draw(sampler, &g->random) : 0;
    double confidence = fmin(fmax(exp(logits[id] - wh_sampler_log_total(sampler, logits)), 0), 1);
    g->classes[at] =
        (int)wh_min((int)(confidence * WH_CONFIDENCE_CLASSES), WH_CONFIDENCE_CLASSES - 1);
    double chance = wh_hit_chance(g->by_class[g->classes[at]], (g->prior + confidence) / 2);

    draft->tokens[at] = g->tokens[at] = id;
    draft->chances[at] = usable * chance * (at ? draft->chances[at - 1] : 1);
    draft->count = g->count;
}

static bool guess_once(const guess_batch *b) {
    wh_drafter *drafter = b->engine->drafter;
    double start = wh_seconds();
    if (forward(b) != WH_OK) return false;
    const float *logits = drafter->model_logits.data;
    for (int64_t i = 0; i < b->count; i++)
        guess(b->choices[i], logits + i * b->engine->model_info->vocabulary);
    wh_costs_record(&drafter->costs, WH_GUESSING, b->count, wh_seconds() - start);
    return true;
}

/* ---- What pays ---- */

/* The tokens that one more guess for the choice is expected to add, less its cost in a batch of
 * `count`. A first guess replaces what the n-grams offered. */
static double gain_of(const wh_choice *choice, int count) {
    const wh_drafter *drafter = choice->request->engine->drafter;
    const wh_draft *draft = choice->draft;
    const wh_guesses *g = &draft->guesses;
    if (g->count == draft->limit || choice->token_count + g->count > drafter->context) return 0;
    double checking = wh_cost_of(&drafter->costs, WH_CHECKING, count * (g->count + 1));
    double cost = checking + wh_cost_of(&drafter->costs, WH_GUESSING, count);
    if (g->count) return draft->chances[g->count - 1] * hit_chance(g) - cost;
    for (int i = 0; i < draft->count; i++) cost += fmax(0, draft->chances[i] - checking);
    return hit_chance(g) - cost;
}

/* Leaves the choices that gain. Fewer share the pass's cost then, so it looks again. */
static void keep_gainers(guess_batch *b) {
    for (int before = 0; b->count != before;) {
        before = b->count;
        b->count = 0;
        for (int i = 0; i < before; i++)
            if (gain_of(b->choices[i], before) > 0) b->choices[b->count++] = b->choices[i];
    }
}

void wh_draft_model_propose(wh_engine *engine) {
    guess_batch wanted = {engine}, ready = {engine};
    WH_EACH_CHOICE (choice, &engine->running) {
        if (choice->draft->guesses.given_up) continue;
        set_prior(engine->drafter, &choice->draft->guesses);
        review(engine->drafter, choice);
        wanted.choices[wanted.count++] = choice;
    }
    keep_gainers(&wanted);
    for (int i = 0, budget = engine->info.prefill_chunk; i < wanted.count; i++)
        if (catch_up(engine, wanted.choices[i], gain_of(wanted.choices[i], wanted.count), &budget))
            ready.choices[ready.count++] = wanted.choices[i];

    for (keep_gainers(&ready); ready.count; keep_gainers(&ready)) {
        if (guess_once(&ready)) continue;
        /* The pool is full. The youngest gives way, and the others go on in the next step. */
        give_up(&ready.choices[ready.count - 1]->draft->guesses);
        return;
    }
}
