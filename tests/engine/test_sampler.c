/* The sampler's choices, against a full sort in double precision. */
#include <math.h>
#include <stdlib.h>

#include "engine/random.h"
#include "engine/sampler.h"
#include "scratch_folder.h"

enum { SMALL = 37, LARGE = 5003, DRAWS = 20000 };

static wh_sampler *prepare(int vocabulary, wh_sampling sampling, const float *logits) {
    wh_sampler *sampler = NULL;
    assert_int_equal(wh_sampling_check(&sampling, vocabulary), WH_OK);
    assert_int_equal(wh_sampler_create(vocabulary, &sampler), WH_OK);
    assert_int_equal(wh_sampler_prepare(sampler, &sampling, &(wh_history){0}, logits), WH_OK);
    return sampler;
}

static int by_logit(const void *a, const void *b, void *context) {
    const float *logits = context;
    int first = *(const int *)a, second = *(const int *)b;
    if (logits[first] == logits[second]) return first - second;
    return logits[first] > logits[second] ? -1 : 1;
}

/* Sorts the ids into `order`, and gives each rank its probability. */
static void expect(int vocabulary, wh_sampling s, const float *logits, int *order, double *p) {
    for (int id = 0; id < vocabulary; id++) order[id] = id;
    qsort_r(order, vocabulary, sizeof *order, by_logit, (void *)logits);
    double total = 0, kept = 0;
    for (int i = 0; i < vocabulary; i++) {
        bool cut = s.top_k && i >= s.top_k;
        total += p[i] =
            cut ? 0 : exp(((double)logits[order[i]] - logits[order[0]]) / s.temperature);
    }
    for (int i = 0; i < vocabulary; i++) {
        if ((s.top_p && kept >= s.top_p * total) || p[i] < s.min_p) p[i] = 0;
        kept += p[i];
    }
    for (int i = 0; i < vocabulary; i++) p[i] /= kept;
}

static void check_frequencies(wh_sampling sampling) {
    float logits[SMALL]; /* scattered values, with ties and one -inf */
    for (int id = 0; id < SMALL; id++) logits[id] = (float)(id * 11 % 17) / 4 - 2;
    logits[5] = -INFINITY;
    double p[SMALL];
    int order[SMALL], counts[SMALL] = {0};
    expect(SMALL, sampling, logits, order, p);
    wh_sampler *sampler = prepare(SMALL, sampling, logits);
    uint64_t random = 0;
    for (int i = 0; i < DRAWS; i++) counts[wh_sampler_draw(sampler, &random)]++;
    wh_sampler_destroy(sampler);
    for (int i = 0; i < SMALL; i++)
        assert_true(fabs(counts[order[i]] - DRAWS * p[i]) <= 4.5 * sqrt(DRAWS * p[i] * (1 - p[i])));
}

static void draws_follow_temperature_top_k_top_p_and_min_p(void **state) {
    (void)state;
    check_frequencies((wh_sampling){.temperature = 1});
    check_frequencies((wh_sampling){.temperature = 2.5, .top_k = 1000, .top_p = 1});
    check_frequencies((wh_sampling){.temperature = 0.7, .top_k = 20, .top_p = 0.8});
    check_frequencies((wh_sampling){.temperature = 0.7, .top_p = 0.9, .min_p = 0.3});
    check_frequencies((wh_sampling){.temperature = 2, .min_p = 1});
    for (int k = 1; k <= 8; k++) check_frequencies((wh_sampling){.temperature = 1, .top_k = k});
    for (int tenths = 0; tenths < 10; tenths++)
        check_frequencies((wh_sampling){.temperature = 1, .top_p = 0.001 + tenths / 10.0});
}

/* Rows with a narrow or a vast spread, with many ties or none, and with holes. */
static void fill_large(float *logits, int kind) {
    unsigned short seed[3] = {kind};
    const double spreads[] = {0.01, 3, 30, 1e30};
    for (int id = 0; id < LARGE; id++) {
        double value = erand48(seed) + erand48(seed) + erand48(seed);
        if (kind & 4) value = round(value * 4);
        logits[id] = kind & 8 && id % 3 ? -INFINITY : (float)(value * spreads[kind & 3] - 5);
    }
}

/* This fixes what a seed means, which users rely on from one release to the next. */
static void a_draw_is_the_rank_at_which_the_probabilities_reach_the_random_number(void **state) {
    (void)state;
    const wh_sampling settings[] = {{.temperature = 1},
                                    {.temperature = 9, .top_k = 700},
                                    {.temperature = 0.8, .top_p = 0.9},
                                    {.temperature = 1.5, .top_k = 4000, .min_p = 0.05}};
    static float logits[LARGE];
    static int order[LARGE];
    static double p[LARGE];
    for (int test = 0; test < 64; test++) {
        fill_large(logits, test / 4);
        expect(LARGE, settings[test % 4], logits, order, p);
        wh_sampler *sampler = prepare(LARGE, settings[test % 4], logits);
        for (uint64_t seed = 0; seed < 30; seed++) {
            double number = wh_random_fraction(&(uint64_t){seed}), before = 0;
            int32_t id = wh_sampler_draw(sampler, &(uint64_t){seed});
            int rank = 0;
            while (order[rank] != id) before += p[rank++];
            assert_true(p[rank] > 0 && before < number + 1e-6 && before + p[rank] > number - 1e-6);
        }
        wh_sampler_destroy(sampler);
    }
}

static void the_top_tokens_come_in_order_of_rank(void **state) {
    (void)state;
    static float logits[LARGE];
    static int order[LARGE];
    static double p[LARGE];
    wh_logprob top[WH_MAX_TOP_LOGPROBS];
    for (int kind = 0; kind < 16; kind++) {
        fill_large(logits, kind);
        expect(LARGE, (wh_sampling){.temperature = 1}, logits, order, p);
        wh_sampler *sampler = prepare(LARGE, (wh_sampling){0}, logits);
        assert_int_equal(wh_sampler_draw(sampler, &(uint64_t){0}), order[0]);
        int count = 1 + kind * 4;
        assert_int_equal(wh_sampler_top(sampler, logits, 2, count, top), count);
        for (int i = 0; i < count; i++)
            assert_true(top[i].id == order[i] && top[i].logprob == logits[order[i]] - 2.0);

        for (int id = 4; id < LARGE; id++) logits[id] = -INFINITY;
        assert_int_equal(wh_sampler_top(sampler, logits, 0, 9, top), kind & 8 ? 2 : 4);
        wh_sampler_destroy(sampler);
    }
}

static void penalties_and_biases_move_the_logits_that_they_name(void **state) {
    (void)state;
    /* Token 0 is twice in the prompt, and token 1 once there and twice in the answer. */
    const int32_t prompt[] = {0, 1, 0}, answer[] = {1, 1};
    const struct {
        wh_sampling sampling;
        int32_t id;
        float logit, adjusted;
    } cases[] = {
        {{.repetition_penalty = 2}, 0, 6, 3},
        {{.repetition_penalty = 2}, 1, -3, -6},
        {{.presence_penalty = 1, .frequency_penalty = 1}, 0, 6, 6},
        {{.presence_penalty = 1}, 1, 6, 5},
        {{.frequency_penalty = -1}, 1, 6, 8},
        {{2, 1, 0.5, &(wh_logit_bias){1, 7}, 1}, 1, 6, 8},
    };
    wh_sampler *sampler;
    assert_int_equal(wh_sampler_create(3, &sampler), WH_OK);
    for (size_t i = 0; i < 2 * sizeof cases / sizeof *cases; i++) {
        /* An untouched token stands just above or just below where the other should land. */
        float logits[] = {-INFINITY, -INFINITY, cases[i / 2].adjusted + (i % 2 ? 0.01F : -0.01F)};
        logits[cases[i / 2].id] = cases[i / 2].logit;
        const wh_sampling *sampling = &cases[i / 2].sampling;
        wh_history history = {0};
        assert_int_equal(wh_history_add(&history, sampling, prompt, 3, false), WH_OK);
        assert_int_equal(wh_history_add(&history, sampling, answer, 2, true), WH_OK);
        assert_int_equal(wh_sampler_prepare(sampler, sampling, &history, logits), WH_OK);
        wh_history_free(&history);
        assert_int_equal(wh_sampler_draw(sampler, &(uint64_t){0}), i % 2 ? 2 : cases[i / 2].id);
    }
    wh_sampler_destroy(sampler);
}

/* A step's penalties visit each entry once. */
static void a_long_text_leaves_one_entry_for_each_distinct_token(void **state) {
    (void)state;
    static int32_t expected[LARGE];
    wh_history history = {0};
    unsigned short seed[3] = {1};
    for (int i = 0; i < 100000; i++) {
        int32_t id = (int32_t)(nrand48(seed) % LARGE);
        expected[id] += i >= 1000;
        wh_sampling sampling = {.repetition_penalty = 2};
        assert_int_equal(wh_history_add(&history, &sampling, &id, 1, i >= 1000), WH_OK);
    }
    assert_int_equal(history.count, LARGE);
    for (int i = 0; i < LARGE; i++)
        assert_int_equal(history.tokens[i].in_answer, expected[history.tokens[i].id]);
    wh_history_free(&history);
}

static void extreme_temperatures_keep_to_the_finite_logits(void **state) {
    (void)state;
    const float logits[] = {-3e38F, 3e38F, -INFINITY, 1};
    wh_sampler *cold = prepare(4, (wh_sampling){.temperature = 1e-320, .min_p = 0.5}, logits);
    wh_sampler *hot = prepare(4, (wh_sampling){.temperature = 1e300, .min_p = 0.5}, logits);
    for (uint64_t seed = 0; seed < 100; seed++) {
        assert_int_equal(wh_sampler_draw(cold, &(uint64_t){seed}), 1);
        assert_int_not_equal(wh_sampler_draw(hot, &(uint64_t){seed}), 2);
    }
    wh_sampler_destroy(cold);
    wh_sampler_destroy(hot);
}

static void a_large_flat_vocabulary_is_cut_by_id(void **state) {
    (void)state;
    enum { FLAT = 1 << 18 };
    static const float logits[FLAT];
    wh_sampling sampling = {.temperature = 1, .top_k = FLAT / 2, .top_p = 0.5};
    wh_sampler *sampler = prepare(FLAT, sampling, logits);
    for (uint64_t seed = 0; seed < 4; seed++) {
        int32_t expected = (int32_t)(wh_random_fraction(&(uint64_t){seed}) * FLAT / 4);
        assert_int_equal(wh_sampler_draw(sampler, &(uint64_t){seed}), expected);
    }
    wh_sampler_destroy(sampler);
}

static void broken_logits_and_settings_are_errors(void **state) {
    (void)state;
    wh_sampler *sampler;
    assert_int_equal(wh_sampler_create(2, &sampler), WH_OK);
    const float rows[][2] = {{1, NAN}, {1, -NAN}, {INFINITY, 1}, {-INFINITY, -INFINITY}};
    const char *causes[] = {"token 1", "token 1", "token 0", "no allowed token"};
    for (int i = 0; i < 4; i++)
        assert_refused(wh_sampler_prepare(sampler, &(wh_sampling){0}, &(wh_history){0}, rows[i]),
                       WH_INVALID, causes[i]);
    wh_sampler_destroy(sampler);

    const struct {
        wh_sampling sampling;
        const char *name;
    } bad[] = {
        {{.temperature = -1}, "temperature"},
        {{.temperature = NAN}, "temperature"},
        {{.top_k = -1}, "top_k"},
        {{.top_p = 1.5}, "top_p"},
        {{.min_p = -0.1}, "min_p"},
        {{.repetition_penalty = -1}, "repetition_penalty"},
        {{.presence_penalty = INFINITY}, "presence_penalty"},
        {{.frequency_penalty = NAN}, "frequency_penalty"},
        {{.bias_count = 1}, "biases is NULL"},
        {{.biases = &(wh_logit_bias){2, 0}, .bias_count = 1}, "an id is 2"},
        {{.biases = &(wh_logit_bias){1, INFINITY}, .bias_count = 1}, "a bias"},
    };
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++)
        assert_refused(wh_sampling_check(&bad[i].sampling, 2), WH_INVALID, bad[i].name);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(draws_follow_temperature_top_k_top_p_and_min_p),
        cmocka_unit_test(a_draw_is_the_rank_at_which_the_probabilities_reach_the_random_number),
        cmocka_unit_test(the_top_tokens_come_in_order_of_rank),
        cmocka_unit_test(penalties_and_biases_move_the_logits_that_they_name),
        cmocka_unit_test(a_long_text_leaves_one_entry_for_each_distinct_token),
        cmocka_unit_test(extreme_temperatures_keep_to_the_finite_logits),
        cmocka_unit_test(a_large_flat_vocabulary_is_cut_by_id),
        cmocka_unit_test(broken_logits_and_settings_are_errors),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
