/* Attention against the float64 reference, on tensors, pages and row pages. */
#include "support.h"

static void check(const problem *p) {
    assert_accurate(p);
    free_all();
}

static void check_all_types(wh_attention_desc desc) {
    for (int t = 0; t < COUNT(float_types); t++) {
        problem p = make_problem(desc, float_types[t]);
        check(&p);
    }
}

static void random_ragged_batches_meet_the_rule(void **state) {
    (void)state;
    static const int heads[][2] = {{71, 1}, {28, 4}, {6, 2}, {48, 2}, {4, 4}, {1, 1}, {9, 3}};
    static const int widths[] = {59, 80, 64, 128, 17, 40, 33, 100};
    static const int edges[] = {1, 64, 128, 256, 512, 1024, 1536};
    for (int trial = 0; trial < 60; trial++) {
        seed_random(trial);
        int32_t queries[3], keys[3];
        const int *shape = heads[trial % COUNT(heads)];
        for (int b = 0; b < 3; b++) {
            keys[b] = RANDOM_OF(edges) + random_int(-1, 1);
            queries[b] = random_int(b == 0, 1 + 100 / shape[0]);
        }
        problem p =
            make_problem((wh_attention_desc){.batch = random_int(1, 3),
                                             .heads = shape[0],
                                             .kv_heads = shape[1],
                                             .head_dim = widths[trial % COUNT(widths)],
                                             .value_dim = random_int(0, 1) ? RANDOM_OF(widths) : 0,
                                             .query_counts = queries,
                                             .key_counts = keys,
                                             .causal = random_int(0, 1),
                                             .scale = trial % 4 ? 0 : 0.2f,
                                             .threads = random_int(1, 5)},
                         float_types[trial % COUNT(float_types)]);
        check(&p);
    }
}

static void every_group_size_meets_the_rule(void **state) {
    (void)state;
    seed_random(1);
    for (int group = 1; group <= 128; group += group < 72 ? 1 : 56)
        for (int queries = 1; queries <= 3; queries += 2)
            check_all_types((wh_attention_desc){.heads = 2 * group,
                                                .kv_heads = 2,
                                                .head_dim = 24,
                                                .queries = queries,
                                                .keys = 70,
                                                .causal = true});
}

static void every_width_meets_the_rule(void **state) {
    (void)state;
    seed_random(2);
    for (int width = 1; width <= 130; width++)
        check_all_types((wh_attention_desc){.heads = 8,
                                            .kv_heads = 1,
                                            .head_dim = width,
                                            .value_dim = 131 - width,
                                            .queries = 2,
                                            .keys = 67});
    check_all_types((wh_attention_desc){
        .heads = 16, .kv_heads = 1, .head_dim = 576, .value_dim = 512, .queries = 1, .keys = 130});
    check_all_types(
        (wh_attention_desc){.heads = 2, .head_dim = WH_MAX_DIM, .queries = 2, .keys = 65});
}

static void long_prefill_and_long_decode_meet_the_rule(void **state) {
    (void)state;
    seed_random(3);
    check_all_types((wh_attention_desc){
        .heads = 2, .kv_heads = 1, .head_dim = 16, .queries = 600, .keys = 600, .causal = true});
    check_all_types((wh_attention_desc){
        .heads = 4, .kv_heads = 1, .head_dim = 16, .queries = 1, .keys = 40000});
}

static void queries_keys_and_values_may_differ_in_type(void **state) {
    (void)state;
    seed_random(5);
    for (int mix = 0; mix < 3 * 3 * 3; mix++) {
        problem p = make_problem((wh_attention_desc){.heads = 14,
                                                     .kv_heads = 2,
                                                     .head_dim = 59,
                                                     .value_dim = 35,
                                                     .queries = 2,
                                                     .keys = 601,
                                                     .causal = true},
                                 float_types[mix % 3]);
        p.k = random_tensor(float_types[mix / 3 % 3], 601 * 2 * 59, 1);
        p.v = random_tensor(float_types[mix / 9], 601 * 2 * 35, 1);
        check(&p);
    }
}

static void latents_meet_the_rule_with_the_bits_of_separate_values(void **state) {
    static const int widths[][2] = {{576, 512}, {288, 256}, {59, 33}, {40, 40}, {65, 1}, {3, 2}};
    seed_random(6);
    for (int i = 0; i < 2 * COUNT(widths); i++, free_all()) {
        problem p = make_problem((wh_attention_desc){.heads = 6,
                                                     .kv_heads = 1 + i % 2,
                                                     .head_dim = widths[i / 2][0],
                                                     .value_dim = widths[i / 2][1],
                                                     .queries = 3,
                                                     .keys = i % 2 ? 131 : 577,
                                                     .causal = true},
                                 TYPE);
        make_latent(&p);
        assert_accurate(&p);
        assert_source_gives(&p, &(wh_kv){.k = p.k, .v = p.v}, attend_tensors(&p));
    }
}

static void conversions_round_to_nearest_even(void **state) {
    (void)state;
    enum { VALUES = 65536 };
    for (int t = 1; t < COUNT(float_types); t++) {
        uint16_t *bits = allocate(VALUES, sizeof *bits), *got = allocate(3 * VALUES, sizeof *got);
        float *wide = allocate(VALUES, sizeof *wide), *near = allocate(3 * VALUES, sizeof *near);
        for (int i = 0; i < VALUES; i++) bits[i] = (uint16_t)i;
        assert_ok(wh_convert(wide, WH_F32, bits, float_types[t], VALUES));
        for (int i = 0; i < VALUES; i++) { /* each tie, and its two neighbours */
            double want = element(bits, float_types[t], i),
                   next = element(bits, float_types[t], (i + 1) % VALUES);
            assert_true(isnan(want) ? isnan(wide[i]) : wide[i] == want);
            if (isinf(next)) next = 2 * want - element(bits, float_types[t], i - 1);
            near[3 * i] = (float)((want + next) / 2);
            near[3 * i + 1] = nextafterf(near[3 * i], INFINITY);
            near[3 * i + 2] = nextafterf(near[3 * i], -INFINITY);
        }
        assert_ok(wh_convert(got, float_types[t], near, WH_F32, 3 * VALUES - 1));
        for (int i = 0; i < 3 * VALUES - 1; i++) {
            double value = element(got, float_types[t], i);
            assert_true(isnan(near[i]) ? isnan(value) : value == round_to(float_types[t], near[i]));
        }
        assert_int_equal(got[3 * VALUES - 1], 0);
    }
    free_all();
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_ragged_batches_meet_the_rule),
        cmocka_unit_test(every_group_size_meets_the_rule),
        cmocka_unit_test(every_width_meets_the_rule),
        cmocka_unit_test(long_prefill_and_long_decode_meet_the_rule),
        cmocka_unit_test(queries_keys_and_values_may_differ_in_type),
        IN_EACH_TYPE(latents_meet_the_rule_with_the_bits_of_separate_values),
        cmocka_unit_test(conversions_round_to_nearest_even),
    };
    return RUN_TESTS(tests);
}
