/* The sampler's choices, against probabilities from a full sort. */
#include <math.h>

#include "engine/sampler.h"
#include "scratch_folder.h"

enum { VOCABULARY = 37, DRAWS = 20000 };

static wh_sampler *create(wh_sampler_desc desc) {
    wh_sampler *sampler = NULL;
    assert_int_equal(wh_sampler_create(&desc, &sampler), WH_OK);
    return sampler;
}

static int32_t pick(wh_sampler *sampler, const float *logits) {
    int32_t id = -1;
    assert_int_equal(wh_sampler_pick(sampler, logits, &id), WH_OK);
    return id;
}

/* Scattered values, with ties and one -inf. */
static void fill_logits(float *logits) {
    for (int id = 0; id < VOCABULARY; id++) logits[id] = (float)(id * 11 % 17) / 4 - 2;
    logits[5] = -INFINITY;
}

static void expected_probabilities(const wh_sampler_desc *desc, const float *logits, double *p) {
    int order[VOCABULARY], count = 0;
    for (int id = 0; id < VOCABULARY; id++) {
        p[id] = 0;
        if (desc->allowed && !desc->allowed[id]) continue;
        int place = count++;
        for (; place > 0 && logits[order[place - 1]] < logits[id]; place--)
            order[place] = order[place - 1];
        order[place] = id;
    }
    if (desc->top_k && desc->top_k < count) count = desc->top_k;
    double total = 0, kept = 0;
    for (int i = 0; i < count; i++) total += exp(logits[order[i]] / desc->temperature);
    for (int i = 0; i < count && (!desc->top_p || kept < desc->top_p * total); i++)
        kept += p[order[i]] = exp(logits[order[i]] / desc->temperature);
    for (int id = 0; id < VOCABULARY; id++) p[id] /= kept;
}

static void check_frequencies(wh_sampler_desc desc) {
    float logits[VOCABULARY];
    double p[VOCABULARY];
    int counts[VOCABULARY] = {0};
    fill_logits(logits);
    desc.vocabulary = VOCABULARY;
    expected_probabilities(&desc, logits, p);
    wh_sampler *sampler = create(desc);
    for (int i = 0; i < DRAWS; i++) counts[pick(sampler, logits)]++;
    wh_sampler_destroy(sampler);
    for (int id = 0; id < VOCABULARY; id++) {
        double deviation = sqrt(DRAWS * p[id] * (1 - p[id]));
        assert_true(fabs(counts[id] - DRAWS * p[id]) <= 4.5 * deviation);
    }
}

static void draws_follow_temperature_top_k_and_top_p(void **state) {
    (void)state;
    check_frequencies((wh_sampler_desc){.temperature = 1});
    check_frequencies((wh_sampler_desc){.temperature = 2.5, .top_k = 1000, .top_p = 1});
    check_frequencies((wh_sampler_desc){.temperature = 0.7, .top_k = 20, .top_p = 0.8});
    for (int k = 1; k <= 8; k++) check_frequencies((wh_sampler_desc){.temperature = 1, .top_k = k});
    for (int tenths = 0; tenths < 10; tenths++)
        check_frequencies((wh_sampler_desc){.temperature = 1, .top_p = 0.001 + tenths / 10.0});
}

static void ids_that_are_not_allowed_are_never_chosen(void **state) {
    (void)state;
    bool allowed[VOCABULARY];
    for (int id = 0; id < VOCABULARY; id++) allowed[id] = id % 3 != 0;
    check_frequencies((wh_sampler_desc){.allowed = allowed, .temperature = 1.2});
    check_frequencies((wh_sampler_desc){.allowed = allowed, .temperature = 1.2, .top_k = 3});

    wh_sampler *greedy = create((wh_sampler_desc){.vocabulary = 4, .allowed = allowed});
    assert_int_equal(pick(greedy, (float[]){9, 1, 2, 9}), 2);
    wh_sampler_destroy(greedy);
}

static void greedy_takes_the_lowest_id_among_equals(void **state) {
    (void)state;
    wh_sampler *sampler = create((wh_sampler_desc){.vocabulary = 4});
    assert_int_equal(pick(sampler, (float[]){-3, -1, -1, -INFINITY}), 1);
    wh_sampler_destroy(sampler);
}

static void a_vanishing_temperature_is_greedy(void **state) {
    (void)state;
    wh_sampler *sampler = create((wh_sampler_desc){.vocabulary = 3, .temperature = 1e-320});
    for (int i = 0; i < 100; i++) assert_int_equal(pick(sampler, (float[]){-3e38F, 3e38F, 1}), 1);
    wh_sampler_destroy(sampler);
}

static void each_sampler_has_its_own_stream_set_by_its_seed(void **state) {
    (void)state;
    float logits[VOCABULARY];
    fill_logits(logits);
    wh_sampler *samplers[3];
    for (int i = 0; i < 3; i++)
        samplers[i] =
            create((wh_sampler_desc){.vocabulary = VOCABULARY, .temperature = 1, .seed = i / 2});
    int agreed = 0;
    for (int i = 0; i < 200; i++) {
        int32_t id = pick(samplers[0], logits);
        agreed += pick(samplers[2], logits) == id;
        assert_int_equal(pick(samplers[1], logits), id);
    }
    assert_true(agreed < 40);
    for (int i = 0; i < 3; i++) wh_sampler_destroy(samplers[i]);
}

static void a_large_flat_vocabulary_is_cut_by_id(void **state) {
    (void)state;
    enum { LARGE = 1 << 18 };
    static const float logits[LARGE];
    wh_sampler *sampler = create(
        (wh_sampler_desc){.vocabulary = LARGE, .temperature = 1, .top_k = LARGE / 2, .top_p = 0.5});
    int32_t highest = 0;
    for (int i = 0; i < 20; i++) {
        int32_t id = pick(sampler, logits);
        if (id > highest) highest = id;
    }
    assert_in_range(highest, LARGE / 8, LARGE / 4 - 1);
    wh_sampler_destroy(sampler);
}

static void broken_logits_and_settings_are_errors(void **state) {
    (void)state;
    int32_t id;
    wh_sampler *sampler = create((wh_sampler_desc){.vocabulary = 2, .temperature = 1});
    assert_int_equal(wh_sampler_pick(sampler, (float[]){1, NAN}, &id), WH_INVALID);
    assert_message_has("token 1");
    assert_int_equal(wh_sampler_pick(sampler, (float[]){INFINITY, 1}, &id), WH_INVALID);
    assert_int_equal(wh_sampler_pick(sampler, (float[]){-INFINITY, -INFINITY}, &id), WH_INVALID);
    wh_sampler_destroy(sampler);

    wh_sampler_desc bad[] = {
        {.vocabulary = 0},
        {.vocabulary = 2, .temperature = -1},
        {.vocabulary = 2, .temperature = NAN},
        {.vocabulary = 2, .top_k = -1},
        {.vocabulary = 2, .top_p = 1.5},
    };
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++)
        assert_int_equal(wh_sampler_create(&bad[i], &sampler), WH_INVALID);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(draws_follow_temperature_top_k_and_top_p),
        cmocka_unit_test(ids_that_are_not_allowed_are_never_chosen),
        cmocka_unit_test(greedy_takes_the_lowest_id_among_equals),
        cmocka_unit_test(a_vanishing_temperature_is_greedy),
        cmocka_unit_test(each_sampler_has_its_own_stream_set_by_its_seed),
        cmocka_unit_test(a_large_flat_vocabulary_is_cut_by_id),
        cmocka_unit_test(broken_logits_and_settings_are_errors),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
