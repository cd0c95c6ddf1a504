/* Attention over lists of keys, against float64 attention that hides the others. */
#include "support.h"

static problem selecting(int seed, wh_type type) {
    static const problem_sizes sizes = {{1, 9}, 0, 600, 2, {1, 3, 5}};
    problem p = random_problem(seed, type, &sizes);
    add_random_selection(&p);
    return p;
}

static void any_selection_meets_the_accuracy_rule(void **state) {
    for (int seed = 0; seed < 60; seed++, clean_up(state)) {
        problem p = selecting(seed, TYPE);
        assert_accurate(&p);
    }
}

static void blocks_of_many_rows_are_accurate(void **state) {
    static const int32_t lists[] = {0, -1, -1, 1, 0, -1, 2, -1, 0};
    wh_selection s = {lists, .width = 3, .key_block = 128, .query_block = 128};
    seed_random(1);
    wh_attention_desc desc = {.heads = 5,
                              .kv_heads = 1,
                              .head_dim = 8,
                              .queries = 270,
                              .keys = 270,
                              .causal = true,
                              .threads = 3,
                              .selection = &s};
    problem p = make_problem(desc, TYPE);
    assert_accurate(&p);
}

static void threads_change_no_bit(void **state) {
    static const problem_sizes sizes = {{1, 2}, 3000, 2100, 2, {16, 20, 30}};
    for (int seed = 0; seed < 12; seed++, clean_up(state)) {
        problem p = random_problem(seed, TYPE, &sizes);
        add_random_selection(&p);
        const float *want = attend_tensors(&p);
        p.desc.threads = random_int(2, 9);
        assert_same_bits(attend_everywhere(&p), want, p.outputs);
    }
}

static problem decode(int keys, const wh_selection *selection) {
    seed_random(2);
    return make_problem((wh_attention_desc){.heads = 4,
                                            .kv_heads = 2,
                                            .head_dim = 32,
                                            .queries = 1,
                                            .keys = keys,
                                            .selection = selection},
                        WH_F32);
}

static void every_key_in_any_order_gives_the_dense_bits(void **state) {
    (void)state;
    problem p = decode(1300, NULL);
    const float *want = attend_tensors(&p);
    for (int key_block = 1; key_block <= 64; key_block *= 8) {
        int width = (1300 + key_block - 1) / key_block;
        p.desc.selection = &(wh_selection){random_order(width), width, key_block};
        assert_same_bits(attend_everywhere(&p), want, p.outputs);
    }
}

/* Most of the keys, and of the page table, are in memory that was never touched or is not there. */
static void nothing_follows_the_context(void **state) {
    (void)state;
    enum { KEYS = WH_MAX_TOKENS, LAST = KEYS / 64 - 1 };
    problem p = decode(128, NULL);
    const float *want = attend_tensors(&p);
    wh_pages pages = poisoned_pages(&p);
    int32_t *table = allocate_fenced((LAST + 1) * sizeof *table, FENCE_AFTER);
    table[7] = pages.tables->pages[0], table[8] = -5, table[LAST] = pages.tables->pages[1];
    pages.tables = &(wh_page_table){table, LAST + 1};
    p.desc.key_counts = (int32_t[]){KEYS};
    p.desc.selection = &(wh_selection){(int32_t[]){LAST, 7}, 2, 64};
    wh_keys_read keys = {1, 1};
    p.extras.keys_read = &keys;
    assert_source_gives(&p, &(wh_kv){.pages = &pages}, want);
    assert_int_equal(keys.read, 1 + 4 * 128);
    assert_int_equal(keys.seen, 1 + 4LL * KEYS);

    wh_plan *plan;
    assert_ok(wh_plan_create(&plan));
    assert_ok(wh_plan_prepare(plan, &p.desc, NULL));
    assert_in_range(wh_plan_bytes(plan), 1, 1 << 20);
    wh_plan_destroy(plan);
}

static void a_plan_reads_the_indices_at_each_run(void **state) {
    (void)state;
    int32_t indices[] = {3, 90};
    problem p = decode(100, &(wh_selection){indices, 2});
    wh_plan *plan;
    assert_ok(wh_plan_create(&plan));
    assert_ok(wh_plan_prepare(plan, &p.desc, NULL));
    wh_tensor out = filled_tensor(WH_F32, p.outputs, NAN);
    for (int run = 0; run < 2; run++, indices[0] = 41) {
        assert_ok(wh_plan_run(plan, &p.q, &(wh_kv){p.k, p.v}, &out, NULL));
        assert_same_bits(out.data, attend_tensors(&p), p.outputs);
    }
    wh_plan_destroy(plan);
}

static void a_nan_reaches_only_the_queries_that_see_it(void **state) {
    static const int32_t keys[] = {99, 98, 70, 3};
    seed_random(3);
    wh_attention_desc desc = {.heads = 1,
                              .head_dim = 16,
                              .queries = 2,
                              .keys = 100,
                              .causal = true,
                              .selection = &(wh_selection){keys, 4, .block_stride = WH_BROADCAST}};
    problem p = make_problem(desc, TYPE);
    uint8_t *shown = memset(allocate(100, 1), 1, 100);
    shown[70] = 0;
    p.extras.mask = (wh_mask){shown, WH_BOOL, .query_stride = WH_BROADCAST};
    const float *clean = attend_tensors(&p);
    for (int key = 4; key < 100; key++) set_elements(p.v, key * 16, key == 98 ? 0 : 16, NAN);
    const float *out = attend_everywhere(&p);
    assert_same_bits(out, clean, 16);
    assert_true(isnan(out[16]));
}

static void assert_refused(wh_selection selection, wh_status status, const char *words) {
    problem p = decode(130, &selection);
    p.desc.threads = 2;
    wh_tensor out = filled_tensor(WH_F32, p.outputs, 7);
    assert_fails(wh_attention(&p.desc, &p.q, &(wh_kv){p.k, p.v}, &out, NULL), status, words);
    assert_same_bits(out.data, filled_tensor(WH_F32, p.outputs, 7).data, p.outputs);
}

static void a_bad_selection_is_refused_by_name(void **state) {
    (void)state;
    assert_refused((wh_selection){(int32_t[]){0, 1, 2, 130}, 2, .head_stride = 2}, WH_INVALID,
                   "names key 130 past the keys (sequence 0 of 130 keys, head 2, query 0)");
    assert_refused((wh_selection){(int32_t[]){3}, 1, 64}, WH_INVALID, "block 3 past the keys");
    assert_refused((wh_selection){(int32_t[]){9, -1, 4, 9}, 4}, WH_INVALID, "key 9 twice");
    assert_refused((wh_selection){(int32_t[]){4, 4}, 2}, WH_INVALID, "key 4 twice");
    assert_refused((wh_selection){(int32_t[]){0, 1, 2, 1, 0, 2}, 6, 64}, WH_INVALID,
                   "block 1 twice");
    assert_refused((wh_selection){(int32_t[]){-2}, 1}, WH_INVALID, "key -2 below 0");
    assert_refused((wh_selection){NULL, 1}, WH_INVALID, "no indices");
    assert_refused((wh_selection){(int32_t[]){0}, -1}, WH_INVALID, "the selection's width");
    assert_refused((wh_selection){(int32_t[]){0}, 1, -1}, WH_INVALID, "key_block");

    problem p = decode(130, &(wh_selection){(int32_t[]){129}, 1});
    wh_tensor out = filled_tensor(WH_F32, p.outputs, 0);
    wh_pages pages = poisoned_pages(&p);
    pages.tables = &(wh_page_table){(int32_t[]){0, 1, 77}, 3};
    assert_fails(wh_attention(&p.desc, &p.q, &(wh_kv){.pages = &pages}, &out, NULL), WH_INVALID,
                 "page 77");
    assert_fails(
        wh_attention_backward(&p.desc, &p.q, &(wh_kv){p.k, p.v}, &out, NULL, &(wh_gradients){0}),
        WH_UNSUPPORTED, "selection");
    p.desc.sparse = 0.1f;
    assert_fails(wh_attention(&p.desc, &p.q, &(wh_kv){p.k, p.v}, &out, NULL), WH_INVALID,
                 "not both");
}

#define TEST(name) cmocka_unit_test_teardown(name, clean_up)

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_EACH_TYPE(any_selection_meets_the_accuracy_rule),
        IN_EACH_TYPE(blocks_of_many_rows_are_accurate),
        IN_TYPE(threads_change_no_bit, 2, "bf16"),
        TEST(every_key_in_any_order_gives_the_dense_bits),
        TEST(nothing_follows_the_context),
        TEST(a_plan_reads_the_indices_at_each_run),
        IN_EACH_TYPE(a_nan_reaches_only_the_queries_that_see_it),
        TEST(a_bad_selection_is_refused_by_name),
    };
    return RUN_TESTS(tests);
}
