/* Sparse decoding: what it leaves out, what it reads, and that its bits never change. */
#include "cache_support.h"

enum { TILES = 24, KEYS = TILES * PAGE - 7 };
#define SHARE 0.05f

static const wh_type page_types[] = {WH_F32, WH_F16, WH_BF16, WH_INT8, WH_INT4};

/* Each page's keys have a part in common, so that a query weighs pages unevenly. */
static problem peaked(wh_attention_desc desc, wh_type page_type) {
    desc.sparse = SHARE;
    desc.causal = true;
    problem p = make_problem(desc, WH_F32);
    int64_t row = p.desc.kv_heads * desc.head_dim;
    float *k = p.k.data;
    const float *common = random_tensor(WH_F32, (p.keys / PAGE + 1) * row, 1.5).data;
    for (int64_t i = 0; i < p.keys * row; i++) k[i] += common[i / row / PAGE * row + i % row];
    p.page_key_type = p.page_value_type = page_type;
    p.sketch_bits = 2;
    return p;
}

static problem peaked_decode(int heads, int head_dim, wh_type page_type) {
    return peaked((wh_attention_desc){.heads = heads,
                                      .kv_heads = 1,
                                      .head_dim = head_dim,
                                      .value_dim = TILES,
                                      .queries = 1,
                                      .keys = KEYS},
                  page_type);
}

static float *attend_pages(const problem *p, wh_keys_read *keys) {
    problem counted = *p;
    wh_pages pages = poisoned_pages(p);
    counted.extras.keys_read = keys;
    return attend(&counted, &(wh_kv){.pages = &pages});
}

static float *attend_densely(problem p) {
    p.desc.sparse = 0;
    return attend_pages(&p, NULL);
}

/* The log-sum-exps tell what part of each row's weight was read. */
static void about_the_stated_share_is_left_out(void **state) {
    static const int widths[] = {24, 40, 64, 72}, groups[] = {1, 2, 3, 6};
    double lost_in_all = 0, rows = 0;
    wh_keys_read keys = {0};
    for (int seed = 0; seed < 40; seed++, clean_up(state)) {
        seed_random(seed);
        int heads = RANDOM_OF(groups);
        problem p = peaked_decode(heads, RANDOM_OF(widths), page_types[seed % 5]);
        if (seed % 7 == 0) make_latent(&p);
        if (seed % 2) add_random_options(&p);
        p.desc.window = seed % 3 ? 0 : 1300;
        p.desc.query_offsets = NULL, p.extras.sinks = NULL, p.wants_lse = true;
        const float *dense = attend_densely(p) + p.outputs,
                    *sparse = attend_pages(&p, &keys) + p.outputs;
        for (int r = 0; r < heads; r++, rows++) {
            double lost = dense[r] == sparse[r] ? 0 : 1 - expf(sparse[r] - dense[r]);
            if (!(lost > -0.01 && lost < 2.5 * SHARE)) fail_msg("seed %d lost %g", seed, lost);
            lost_in_all += lost;
        }
    }
    assert_true(lost_in_all / rows > SHARE / 10 && lost_in_all / rows < SHARE);
    assert_true(keys.read < keys.seen * 3 / 4);
}

/* The estimates' errors grow with the scores, and must not hide the few keys that then matter. */
static void a_sharp_head_loses_no_more(void **state) {
    enum { QUERIES = 100 };
    for (int deviation = 4; deviation <= 64; deviation *= 2, clean_up(state)) {
        seed_random(deviation);
        problem p = peaked((wh_attention_desc){.heads = 1,
                                               .head_dim = 64,
                                               .value_dim = 1,
                                               .queries = QUERIES,
                                               .keys = KEYS,
                                               .sparse_from = (int32_t[]){0}},
                           WH_F32);
        p.k = random_tensor(WH_F32, KEYS * 64, 1);
        p.q = random_tensor(WH_F32, QUERIES * 64, deviation);
        p.wants_lse = true;
        const float *dense = attend_densely(p) + QUERIES,
                    *sparse = attend_pages(&p, NULL) + QUERIES;
        double lost = 0;
        for (int r = 0; r < QUERIES; r++) lost += (1 - expf(sparse[r] - dense[r])) / QUERIES;
        if (!(lost < SHARE)) fail_msg("at a deviation of %d, %g is lost", deviation, lost);
    }
}

/* Value t is 1 in the dimension of its page, so the output shows which pages were read. */
static void it_is_exact_over_the_pages_that_it_reports(void **state) {
    for (int seed = 0; seed < 4; seed++, clean_up(state)) {
        seed_random(seed);
        problem p = peaked_decode(2, 32, WH_F32);
        p.v = filled_tensor(WH_F32, KEYS * TILES, 0);
        for (int t = 0; t < KEYS; t++) set_element(p.v.data, WH_F32, t * TILES + t / PAGE, 1);
        wh_keys_read keys = {0};
        float *out = attend_pages(&p, &keys);
        int32_t tiles[TILES], count = 0;
        for (int t = 0; t < TILES; t++)
            if (out[t] > 0) tiles[count++] = t;
        assert_in_range(count, 4, TILES - 4);
        assert_true(tiles[0] == 0 && tiles[count - 3] == TILES - 3);
        assert_int_equal(keys.read, 2 * (count * PAGE - 7));
        assert_int_equal(keys.seen, 2 * KEYS);
        p.desc.selection = &(wh_selection){tiles, count, PAGE};
        assert_true(relative_error(doubles_of((wh_tensor){out}, p.outputs),
                                   reference_of(&p, WH_TYPE_DEFAULT, NULL), p.outputs) < 1e-5);
    }
}

/* The key is no longer than the others, and hardly moves its page's mean. */
static void one_key_that_matches_is_found_at_any_depth(void **state) {
    for (int t = 0; t < COUNT(page_types); t++, clean_up(state)) {
        seed_random(t);
        problem p = peaked_decode(1, 80, page_types[t]);
        p.k = random_tensor(WH_F32, KEYS * 80, 1);
        p.q = random_tensor(WH_F32, 80, 2.5);
        int key = PAGE + t * 271;
        for (int i = 0; i < 80; i++)
            set_element(p.k.data, WH_F32, key * 80 + i, element(p.q.data, WH_F32, i) / 2.5);
        set_elements(p.v, key * TILES, TILES, 9);
        wh_keys_read keys = {0};
        assert_true(attend_pages(&p, &keys)[0] > 8);
        assert_int_equal(keys.read, 5 * PAGE - 7);
    }
}

static void flat_attention_is_dense_unless_one_key_stands_out(void **state) {
    (void)state;
    seed_random(1);
    problem p = peaked_decode(1, 64, WH_BF16);
    p.k = random_tensor(WH_F32, KEYS * 64, 1);
    p.q = random_tensor(WH_F32, 64, 1);
    wh_keys_read keys = {0};
    assert_same_bits(attend_pages(&p, &keys), attend_densely(p), p.outputs);
    assert_int_equal(keys.read, KEYS);
    for (int i = 0; i < 64; i++)
        set_element(p.k.data, WH_F32, 130 * 64 + i, 40 * element(p.q.data, WH_F32, i));
    attend_pages(&p, &keys);
    assert_int_equal(keys.read, KEYS + 5 * PAGE - 7);

    p.k = random_tensor(WH_F32, KEYS * 64, 1); /* or one page */
    for (int i = 0; i < PAGE * 64; i++)
        ((float *)p.k.data)[9 * PAGE * 64 + i] += 2 * ((float *)p.q.data)[i % 64];
    keys.read = 0;
    attend_pages(&p, &keys);
    assert_int_equal(keys.read, 5 * PAGE - 7);
}

static void a_key_that_is_not_finite_is_never_left_out(void **state) {
    for (int t = 0; t < COUNT(page_types); t++, clean_up(state)) {
        seed_random(t);
        problem p = peaked_decode(2, 32, page_types[t]);
        set_element(p.k.data, WH_F32, 300 * 32, NAN);
        assert_true(isnan(attend_pages(&p, NULL)[0]));
    }
}

/* Sequence 0 has a prompt's last tokens and then a draft. 1 decodes, and 2 is too short. */
static void threads_the_batch_and_chunks_change_no_bit(void **state) {
    static const int32_t queries[] = {7, 1, 1}, keys[] = {2 * KEYS, 5000, 900};
    static const int32_t from[] = {2 * KEYS - 4, 0, 0};
    for (int seed = 0; seed < 6; seed++, clean_up(state)) {
        seed_random(seed);
        int heads = seed % 3 ? 4 : 40;
        problem p = peaked((wh_attention_desc){.batch = 3,
                                               .heads = heads,
                                               .kv_heads = 2,
                                               .head_dim = 32,
                                               .query_counts = queries,
                                               .key_counts = keys,
                                               .sparse_from = from,
                                               .threads = 1},
                           page_types[seed % 5]);
        int64_t row = heads * 32;
        wh_pages pages = poisoned_pages(&p);
        const float *want = attend(&p, &(wh_kv){.pages = &pages}), *dense = attend_densely(p);
        assert_same_bits(want, dense, 3 * row);
        assert_int_not_equal(first_difference(want + 3 * row, dense + 3 * row, 5 * row), -1);
        assert_same_bits(want + 8 * row, dense + 8 * row, row);
        p.desc.threads = random_int(2, 9);
        assert_source_gives(&p, &(wh_kv){.pages = &pages}, want);
        for (int query = 5; query < 8; query++) {
            problem alone = part_of(&p, query / 7, query % 7, 1);
            alone.desc.sparse_from = NULL;
            assert_same_bits(attend_pages(&alone, NULL), want + query * row, row);
        }
    }
}

static void append(wh_sequence *sequence, const problem *p, int end) {
    int first = wh_sequence_length(sequence);
    wh_new_tokens tokens = {.tokens = end - first,
                            .k = tensor_from(p->k, (int64_t)first * p->desc.head_dim),
                            .v = tensor_from(p->v, (int64_t)first * TILES)};
    assert_ok(wh_cache_append(&sequence, 0, &tokens));
}

static wh_cache *cache_for(const problem *p, int sketch_bits) {
    wh_kv_shape shape = {1, p->desc.head_dim, TILES, p->page_key_type, .sketch_bits = sketch_bits};
    return create_cache(&(wh_cache_desc){.shape = shape, .max_tokens = 5 * KEYS});
}

static wh_sequence *through_a_snapshot(wh_sequence *sequence, wh_cache *cache) {
    wh_snapshot *snapshot;
    assert_ok(wh_snapshot_save(sequence, &(wh_snapshot_desc){0}, "sparse.whkv"));
    assert_ok(wh_snapshot_open("sparse.whkv", &snapshot));
    assert_ok(wh_snapshot_load(snapshot, NULL, wh_sequence_length(sequence), cache, &sequence));
    wh_snapshot_destroy(snapshot);
    return sequence;
}

static void sketches_survive_forks_truncation_prefix_hits_and_snapshots(void **state) {
    for (int t = 0; t < COUNT(page_types); t++, clean_up(state)) {
        seed_random(t);
        problem p = peaked_decode(2, 32, page_types[t]),
                other = peaked_decode(2, 32, page_types[t]);
        const float *want = attend_pages(&p, NULL);
        wh_cache *cache = cache_for(&p, 2), *plain = cache_for(&p, 0);
        wh_sequence *ways[4];
        assert_ok(wh_sequence_create(cache, &ways[0]));
        append(ways[0], &p, 200);
        append(ways[0], &other, 900);
        assert_ok(wh_sequence_fork(ways[0], &ways[1]));
        for (int way = 0; way < 2; way++) {
            assert_ok(wh_sequence_truncate(ways[way], 200));
            for (int end = 201; end <= KEYS; end++) append(ways[way], &p, end);
        }
        wh_prompt prompt = {random_order(KEYS), KEYS};
        assert_ok(wh_prefix_insert(ways[0], &prompt));
        assert_ok(wh_prefix_find(cache, &prompt, &ways[2]));
        assert_int_equal(wh_sequence_length(ways[2]), (TILES - 1) * PAGE);
        append(ways[2], &p, KEYS);
        ways[3] = through_a_snapshot(through_a_snapshot(ways[1], plain), cache);
        for (int way = 0; way < 4; way++)
            assert_source_gives(&p, &(wh_kv){.sequences = &ways[way]}, want);
        wh_cache_destroy(cache);
        wh_cache_destroy(plain);
    }
}

static void what_cannot_be_sparse_is_refused_by_name(void **state) {
    (void)state;
    problem p = peaked_decode(1, 16, WH_F32);
    wh_tensor out = filled_tensor(WH_F32, p.outputs, 0);
    wh_pages pages = poisoned_pages(&p);
    wh_kv kv = {.pages = &pages};
    assert_fails(wh_attention(&p.desc, &p.q, &(wh_kv){p.k, p.v}, &out, NULL), WH_INVALID, "sketch");
    pages.page_count = 3;
    assert_fails(wh_attention(&p.desc, &p.q, &kv, &out, NULL), WH_INVALID, "page_count is 3");
    pages.shape.sketch_bits = 1;
    assert_fails(wh_attention(&p.desc, &p.q, &kv, &out, NULL), WH_INVALID, "sketch_bits is 1");
    const float shares[] = {-0.1f, 1, NAN};
    for (int i = 0; i < COUNT(shares); i++) {
        p.desc.sparse = shares[i];
        assert_fails(wh_attention(&p.desc, &p.q, &kv, &out, NULL), WH_INVALID, "sparse is");
    }
}

#define TEST(name) cmocka_unit_test_teardown(name, clean_up)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(about_the_stated_share_is_left_out),
        TEST(a_sharp_head_loses_no_more),
        TEST(it_is_exact_over_the_pages_that_it_reports),
        TEST(one_key_that_matches_is_found_at_any_depth),
        TEST(flat_attention_is_dense_unless_one_key_stands_out),
        TEST(a_key_that_is_not_finite_is_never_left_out),
        TEST(threads_the_batch_and_chunks_change_no_bit),
        TEST(sketches_survive_forks_truncation_prefix_hits_and_snapshots),
        TEST(what_cannot_be_sparse_is_refused_by_name),
    };
    return RUN_TESTS_IN_A_FOLDER(tests);
}
