/* Attention against the float64 reference, on tensors and on pages. */
#include "support.h"

/* The accuracy rule: 1e-5 in f32; in 16 bits, twice the error of plain attention in that type. */
static void check(const problem *p) {
    const wh_attention_desc *d = &p->desc;
    wh_type type = p->q.type;
    double *q = doubles_of(p->q, p->queries * d->heads * d->head_dim);
    double *k = doubles_of(p->k, p->keys * d->kv_heads * d->head_dim);
    double *v = doubles_of(p->v, p->keys * d->kv_heads * d->value_dim);
    double *want = reference_attention(d, q, k, v, WH_TYPE_DEFAULT), limit = 1e-5;
    if (type != WH_F32)
        limit = 2 * relative_error(reference_attention(d, q, k, v, type), want, p->outputs);

    wh_pages pages = poisoned_pages(p);
    wh_tensor out = filled_tensor(type, p->outputs, NAN);
    assert_ok(wh_attention(d, &p->q, &(wh_kv){.pages = &pages}, &out, NULL));
    double error = relative_error(doubles_of(out, p->outputs), want, p->outputs);
    if (!(error <= limit))
        fail_msg("%s, heads %d/%d, widths %d/%d, %d x %d, causal %d: error %g is above %g",
                 wh_type_name(type), d->heads, d->kv_heads, d->head_dim, d->value_dim,
                 d->query_counts[0], d->key_counts[0], d->causal, error, limit);
    assert_memory_equal(attend_tensors(p), attend(p, &(wh_kv){.pages = &pages}),
                        p->outputs * sizeof(float));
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

static void f32_queries_get_f32_arithmetic_on_16_bit_keys(void **state) {
    (void)state;
    seed_random(4);
    for (int t = 1; t < COUNT(float_types); t++) {
        problem p = make_problem(
            (wh_attention_desc){
                .heads = 7, .kv_heads = 1, .head_dim = 59, .queries = 3, .keys = 601},
            float_types[t]);
        p.q = random_tensor(WH_F32, 3 * 7 * 59, 1);
        check(&p);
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
        cmocka_unit_test(f32_queries_get_f32_arithmetic_on_16_bit_keys),
        cmocka_unit_test(conversions_round_to_nearest_even),
    };
    return RUN_TESTS(tests);
}
