/* When an engine drafts, and what that saves. test_engine_property shows that no bit changes. */
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "engine/ngrams.h"
#include "engine/random.h"
#include "engine_jobs.h"
#include "model/model.h"

/* ---- N-grams ---- */

static int suffix_in_common(const int32_t *tokens, int earlier, int end) {
    int length = 0;
    while (length < earlier && tokens[earlier - 1 - length] == tokens[end - 1 - length]) length++;
    return length;
}

static void a_match_is_real_and_is_found_where_one_exists(void **state) {
    (void)state;
    enum { TOKENS = 1500 };
    static int32_t tokens[TOKENS];
    unsigned short random[3] = {1, 2, 3};
    for (int alphabet = 2; alphabet <= 2000; alphabet *= 10) {
        wh_ngrams ngrams = {0};
        for (int end = 1; end <= TOKENS; end++) {
            tokens[end - 1] = (int32_t)(nrand48(random) % alphabet);
            assert_int_equal(wh_ngrams_add(&ngrams, tokens), WH_OK);
            int longest = 0, found = ngrams.match_length;
            for (int earlier = 1; earlier < end; earlier++)
                longest = (int)wh_max(longest, suffix_in_common(tokens, earlier, end));
            assert_in_range(found, longest >= 4 ? 4 : wh_min(longest, 2), longest);
            if (found) assert_int_equal(found, suffix_in_common(tokens, ngrams.match_end, end));
        }
        for (int order = 0; order < WH_NGRAM_ORDERS; order++)
            assert_true(ngrams.tables[order].slot_count <= 4L * TOKENS);
        wh_ngrams_free(&ngrams);
    }
}

static void tokens_that_collide_make_no_long_search(void **state) {
    (void)state;
    enum { DISTINCT = 500, SLOTS = 1024 };
    static int32_t tokens[2 * DISTINCT];
    for (int32_t id = 0, count = 0; count < DISTINCT; id++)
        if (wh_random_mix(id + 1) % SLOTS == 0) tokens[count++] = id;
    memcpy(tokens + DISTINCT, tokens, DISTINCT * sizeof *tokens);
    wh_ngrams ngrams = {0};
    while (ngrams.seen < 2 * DISTINCT) assert_int_equal(wh_ngrams_add(&ngrams, tokens), WH_OK);
    assert_int_equal(ngrams.tables[0].count, WH_NGRAM_PROBES);
    assert_int_equal(ngrams.match_end, DISTINCT);
    wh_ngrams_free(&ngrams);
}

static void a_draft_that_reaches_the_texts_end_repeats(void **state) {
    (void)state;
    const int32_t tokens[] = {9, 1, 2, 3, 1, 2}, expected[] = {3, 1, 2, 3, 1, 2, 3};
    int32_t draft[WH_COUNT(expected)];
    wh_ngrams ngrams = {0};
    while (ngrams.seen < 6) assert_int_equal(wh_ngrams_add(&ngrams, tokens), WH_OK);
    wh_ngrams_continue(&ngrams, tokens, WH_COUNT(draft), draft);
    assert_memory_equal(draft, expected, sizeof draft);
    wh_ngrams_free(&ngrams);
}

/* ---- The engine ---- */

enum { ANSWER = 600 };

/* An answer that is one letter over and over, or else `variety` letters at random. */
static wh_request_desc of_letters(int variety, int seed) {
    static wh_logit_bias biases[26];
    for (int i = 0; i < 26; i++) biases[i] = (wh_logit_bias){'a' + i, 1000};
    wh_request_desc desc = ask(20, seed, ANSWER);
    desc.sampling =
        (wh_sampling){.biases = biases, .bias_count = variety, .temperature = 20, .seed = seed};
    return desc;
}

static wh_engine_stats stats_of(wh_engine_desc desc, rig_costs machine, int clients, int variety) {
    rig_machine = machine;
    desc.uneven_steps = true;
    wh_engine *engine = rig_engine(ONE_WINDOW, desc);
    for (int i = 0; i < clients; i++) submit(engine, i, of_letters(variety, i));
    drain(engine);
    wh_engine_stats stats = wh_engine_get_stats(engine);
    assert_int_equal(stats.generated_tokens, clients * ANSWER);
    wh_engine_destroy(engine);
    return stats;
}

static void drafts_grow_while_they_are_accepted_up_to_the_limit(void **state) {
    (void)state;
    rig_costs machine = {0.1};
    wh_engine_stats stats = stats_of((wh_engine_desc){0}, machine, 1, 1);
    assert_true(stats.steps < ANSWER / 10 && stats.accepted_tokens + stats.steps == ANSWER);
    stats = stats_of((wh_engine_desc){.draft = 2}, machine, 1, 1);
    assert_in_range(stats.steps, ANSWER / 3, ANSWER / 2);
    stats = stats_of((wh_engine_desc){.draft = WH_NO_DRAFT}, machine, 1, 1);
    assert_true(stats.steps == ANSWER && stats.drafted_tokens == 0);
}

static void drafting_stops_where_it_is_seldom_right(void **state) {
    (void)state;
    assert_true(stats_of((wh_engine_desc){0}, (rig_costs){0.25}, 1, 26).drafted_tokens <
                ANSWER / 20);
}

/* Half of the drafts are right. That pays alone, but not once arithmetic binds. */
static void drafting_stops_under_load(void **state) {
    (void)state;
    rig_costs machine = {0.2};
    assert_true(stats_of((wh_engine_desc){0}, machine, 1, 2).drafted_tokens > ANSWER / 2);
    assert_true(stats_of((wh_engine_desc){0}, machine, JOBS, 2).drafted_tokens <
                JOBS * ANSWER / 10);
}

/* The model drafts for itself, and n-grams are no help. */
static void a_draft_model_follows_the_seed_and_runs_only_if_it_is_fast(void **state) {
    (void)state;
    wh_engine_desc desc = {.draft_model = rig_model(ONE_WINDOW)};
    assert_true(stats_of(desc, (rig_costs){0.1, 0.1}, 1, 26).accepted_tokens > ANSWER / 2);
    assert_true(stats_of(desc, (rig_costs){0.1, 0.1}, 3, 26).accepted_tokens > 3 * ANSWER / 2);
    assert_true(stats_of(desc, (rig_costs){0.1, 1.5}, 1, 26).accepted_tokens < ANSWER / 10);
}

static void by_default_a_step_gives_each_choice_exactly_one_token(void **state) {
    (void)state;
    rig_machine = (rig_costs){RIG_CHEAP};
    wh_engine *engine = rig_engine(NO_WINDOW, (wh_engine_desc){0});
    job *both[] = {submit(engine, 0, of_letters(1, 0)), submit(engine, 1, of_letters(1, 1))};
    for (int steps = 1; steps <= ANSWER; steps++) {
        step(engine, 1);
        assert_true(both[0]->counts[0] == steps && both[1]->counts[0] == steps);
    }
    assert_true(wh_engine_get_stats(engine).accepted_tokens > 3 * ANSWER / 2);
    wh_engine_destroy(engine);
}

static void refuses(wh_engine_desc desc, const char *cause) {
    desc.model = rig_model(NO_WINDOW);
    assert_int_equal(wh_engine_create(&desc, &(wh_engine *){NULL}), WH_INVALID);
    assert_non_null(strstr(wh_last_error(), cause));
}

static void bad_settings_are_refused_by_name(void **state) {
    (void)state;
    refuses((wh_engine_desc){.draft = WH_MAX_DRAFT + 1}, "draft is 64");
    refuses((wh_engine_desc){.sparse = 1}, "sparse must be");
    wh_model *other;
    assert_int_equal(wh_model_open(&(wh_model_desc){"."}, &other), WH_OK);
    refuses((wh_engine_desc){.draft_model = other}, "draft_model: the model has no weights");
    other->info.vocabulary++;
    refuses((wh_engine_desc){.draft_model = other}, "draft_model has a vocabulary of 271");
    wh_model_destroy(other);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_match_is_real_and_is_found_where_one_exists),
        cmocka_unit_test(tokens_that_collide_make_no_long_search),
        cmocka_unit_test(a_draft_that_reaches_the_texts_end_repeats),
        cmocka_unit_test(drafts_grow_while_they_are_accepted_up_to_the_limit),
        cmocka_unit_test(drafting_stops_where_it_is_seldom_right),
        cmocka_unit_test(drafting_stops_under_load),
        cmocka_unit_test(a_draft_model_follows_the_seed_and_runs_only_if_it_is_fast),
        cmocka_unit_test(by_default_a_step_gives_each_choice_exactly_one_token),
        cmocka_unit_test(bad_settings_are_refused_by_name),
    };
    return cmocka_run_group_tests(tests, rig_open, rig_close);
}
