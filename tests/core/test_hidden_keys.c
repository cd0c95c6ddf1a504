/* A key that a query does not see never reaches its output, even if it holds NaN or infinity. */
#include "support.h"

static const double poisons[] = {NAN, INFINITY, -INFINITY};

static void poison(const problem *p, int64_t first_key, int64_t keys) {
    int k_row = p->desc.kv_heads * p->desc.head_dim, v_row = p->desc.kv_heads * p->desc.value_dim;
    set_elements(p->k, first_key * k_row, keys * k_row, RANDOM_OF(poisons));
    set_elements(p->v, first_key * v_row, keys * v_row, RANDOM_OF(poisons));
}

static wh_attention_desc small_causal(int queries, int keys) {
    return (wh_attention_desc){.heads = 6,
                               .kv_heads = 2,
                               .head_dim = 21,
                               .queries = queries,
                               .keys = keys,
                               .causal = true};
}

static void unused_slots_of_a_page_are_hidden(void **state) {
    for (int keys = 1; keys <= 130; keys++) {
        problem p = make_problem(small_causal(1, keys), TYPE);
        assert_true(isfinite(attend_everywhere(&p)[0]));
    }
}

static void future_keys_are_hidden(void **state) {
    enum { QUERIES = 70, KEYS = 550 };
    problem p = make_problem(small_causal(QUERIES, KEYS), TYPE);
    float *clean = attend_tensors(&p);
    for (int spared = QUERIES - 1; spared > 0; spared -= 3) {
        poison(&p, KEYS - QUERIES + spared, QUERIES - spared);
        float *out = attend_everywhere(&p);
        int64_t floats = p.outputs / QUERIES * spared;
        assert_same_bits(out, clean, floats);
        assert_false(isfinite(out[floats]));
    }
}

/* These values are read in place, with the other head's between them. */
static void a_masked_key_among_strided_values_is_hidden(void **state) {
    enum { KEYS = 100, HIDDEN = 37 };
    wh_attention_desc desc = small_causal(1, KEYS);
    desc.head_dim = 32;
    problem p = make_problem(desc, TYPE);
    bool shown[KEYS];
    for (int key = 0; key < KEYS; key++) shown[key] = key != HIDDEN;
    p.extras.mask = (wh_mask){.data = shown, .type = WH_BOOL};
    float *clean = attend_tensors(&p);
    poison(&p, HIDDEN, 1);
    assert_same_bits(attend_everywhere(&p), clean, p.outputs);
}

static void other_sequences_are_hidden(void **state) {
    wh_attention_desc desc = small_causal(2, 77);
    desc.batch = 3;
    problem p = make_problem(desc, TYPE);
    float *clean = attend_tensors(&p);
    poison(&p, 0, 77);
    poison(&p, 2 * 77, 77);
    set_elements(p.q, 0, 2 * desc.heads * desc.head_dim, NAN);
    int64_t third = p.outputs / 3;
    assert_same_bits(attend_everywhere(&p) + third, clean + third, third);
}

static void append(wh_sequence *sequence, const problem *p) {
    wh_new_tokens tokens = {.tokens = (int)p->keys, .k = p->k, .v = p->v};
    assert_ok(wh_cache_append(&sequence, 0, &tokens));
}

static void truncated_and_freed_tokens_are_hidden(void **state) {
    static const int lengths[] = {1, 2, 13, 63, 64, 65, 100};
    for (int i = 0; i < COUNT(lengths); i++) {
        problem p = make_problem(small_causal(2, lengths[i]), TYPE);
        problem junk = make_problem(small_causal(1, 128 - lengths[i]), TYPE);
        poison(&junk, 0, junk.keys);
        wh_cache *cache;
        wh_sequence *sequence;
        wh_kv_shape shape = {.kv_heads = 2, .head_dim = 21, .type = TYPE};
        assert_ok(wh_cache_create(&(wh_cache_desc){.shape = shape, .max_tokens = 128}, &cache));
        for (int owner = 0; owner < 2; owner++) { /* the second gets the first's pages */
            wh_kv kv = {.sequences = &sequence};
            assert_ok(wh_sequence_create(cache, &sequence));
            append(sequence, &p);
            append(sequence, &junk);
            assert_ok(wh_sequence_truncate(sequence, lengths[i]));
            assert_same_bits(attend(&p, &kv), attend_tensors(&p), p.outputs);
            assert_ok(wh_sequence_truncate(sequence, 0));
            append(sequence, &junk);
            wh_sequence_release(sequence);
        }
        wh_cache_destroy(cache);
    }
}

static void an_earlier_run_of_the_plan_leaves_nothing_behind(void **state) {
    wh_plan *plan;
    assert_ok(wh_plan_create(&plan));
    for (int trial = 0; trial < 30; trial++) {
        wh_attention_desc desc = small_causal(random_int(1, 40), random_int(0, 1100));
        desc.head_dim = random_int(1, 40);
        desc.threads = 3;
        problem p = make_problem(desc, TYPE);
        wh_tensor out = filled_tensor(WH_F32, p.outputs, NAN);
        wh_tensor junk = filled_tensor(RANDOM_OF(float_types), desc.head_dim, NAN);
        junk.token_stride = junk.head_stride = WH_BROADCAST;
        assert_ok(wh_plan_prepare(plan, &p.desc, NULL));
        assert_ok(wh_plan_run(plan, &junk, &(wh_kv){.k = junk, .v = junk}, &out, NULL));
        assert_ok(wh_plan_run(plan, &p.q, &(wh_kv){.k = p.k, .v = p.v}, &out, NULL));
        assert_same_bits(out.data, attend_tensors(&p), p.outputs);
    }
    wh_plan_destroy(plan);
}

/* An engine that has given such pages back leaves stale numbers in its tables. */
static void pages_that_no_query_sees_need_not_exist(void **state) {
    static const int page_sizes[] = {1, 4, 16, 48, 256, WH_PAGE_TOKENS};
    for (int trial = 0; trial < 60; trial++, free_all()) {
        int size = page_sizes[trial % COUNT(page_sizes)], offset = random_int(200, 600);
        problem p = make_problem(small_causal(3, 700), TYPE);
        p.desc.query_offsets = &offset;
        p.desc.window = random_int(1, 200);
        const float *want = attend_tensors(&p);
        int begin = offset + 1 - p.desc.window, end = offset + 3;
        poison(&p, 0, begin);
        poison(&p, end, 700 - end);
        wh_pages pages = poisoned_pages(&p);
        wh_row_pages rows = poisoned_row_pages(&p, size, random_int(NHD, HND));
        wh_kv kv = size == WH_PAGE_TOKENS ? (wh_kv){.pages = &pages} : (wh_kv){.row_pages = &rows};
        int count = (end + size - 1) / size;
        int32_t *ids = allocate_fenced(count * sizeof *ids, FENCE_AFTER);
        for (int i = 0; i < count; i++)
            ids[i] =
                i < begin / size ? INT32_MIN : (kv.pages ? pages.tables : rows.tables)->pages[i];
        pages.tables = rows.tables = &(wh_page_table){ids, count};
        assert_source_gives(&p, &kv, want);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_EACH_TYPE(unused_slots_of_a_page_are_hidden),
        IN_EACH_TYPE(future_keys_are_hidden),
        IN_EACH_TYPE(a_masked_key_among_strided_values_is_hidden),
        IN_EACH_TYPE(other_sequences_are_hidden),
        IN_EACH_TYPE(truncated_and_freed_tokens_are_hidden),
        IN_EACH_TYPE(an_earlier_run_of_the_plan_leaves_nothing_behind),
        IN_EACH_TYPE(pages_that_no_query_sees_need_not_exist),
    };
    seed_random(0);
    return RUN_TESTS(tests);
}
