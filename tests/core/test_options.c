/* Random combinations of masks, windows, offsets, softcaps, ALiBi, sinks and latents. */
#include "support.h"

static problem problem_of(int seed, wh_type type) {
    static const problem_sizes sizes = {
        .queries = {2, 12}, .most_keys = 2100, .most_kv_heads = 2, .groups = {1, 2, 5}};
    return random_problem(seed, type, &sizes);
}

static void any_combination_meets_the_accuracy_rule(void **state) {
    for (int seed = 0; seed < 80; seed++, free_all()) {
        problem p = problem_of(seed, TYPE);
        assert_accurate(&p);
    }
}

static void any_combination_keeps_its_bits_in_chunks_and_on_threads(void **state) {
    for (int seed = 100; seed < 160; seed++, free_all()) {
        problem p = problem_of(seed, TYPE);
        p.wants_lse = true;
        const float *out = attend_tensors(&p), *lse = out + p.outputs;
        p.desc.threads = random_int(2, 9);
        assert_source_gives(&p, &(wh_kv){.k = p.k, .v = p.v}, out);
        for (int b = 0; b < p.desc.batch; b++) {
            for (int first = 0, count; first < p.desc.query_counts[b]; first += count) {
                count = random_int(1, p.desc.query_counts[b] - first);
                problem part = part_of(&p, b, first, count);
                const float *got = attend_tensors(&part);
                assert_same_bits(got, out, part.outputs);
                assert_same_bits(got + part.outputs, lse, count * p.desc.heads);
                out += part.outputs;
                lse += count * p.desc.heads;
            }
        }
    }
}

/* The reference says which rows see a poisoned key. The others must not change. */
static void any_combination_hides_nan_from_the_rows_that_do_not_see_it(void **state) {
    int spared = 0, struck = 0;
    for (int seed = 200; seed < 280; seed++, free_all()) {
        problem p = problem_of(seed, TYPE);
        const float *clean = attend_tensors(&p);
        int k_row = p.desc.kv_heads * p.desc.head_dim, dim = p.desc.value_dim;
        for (int i = 0; i < 3 && p.keys; i++) {
            int key = random_int(0, (int)p.keys - 1);
            set_elements(p.k, key * k_row, k_row, NAN);
            set_elements(p.v, key * p.desc.kv_heads * dim, p.desc.kv_heads * dim, NAN);
        }
        const double *want = reference_of(&p, WH_TYPE_DEFAULT, NULL);
        const float *out = attend_everywhere(&p);
        for (int64_t at = 0; at < p.outputs; at += dim) {
            if (isnan(want[at])) assert_true(isnan(out[at]));
            else assert_same_bits(out + at, clean + at, dim);
            ++*(isnan(want[at]) ? &struck : &spared);
        }
    }
    assert_true(spared > 500 && struck > 500);
}

static problem prompt(int queries, int keys, wh_type type) {
    seed_random(0);
    return make_problem((wh_attention_desc){.heads = 4,
                                            .kv_heads = 2,
                                            .head_dim = 16,
                                            .queries = queries,
                                            .keys = keys,
                                            .causal = true,
                                            .threads = 3},
                        type);
}

static void steep_alibi_slopes_meet_the_rule_far_into_a_sequence(void **state) {
    problem p = prompt(2, 20000, TYPE);
    p.extras.alibi_slopes = (float[]){1, 0.25f, 1 / 16.0f, 1 / 256.0f};
    p.wants_lse = true;
    assert_accurate(&p);
}

static void a_mask_of_a_causal_window_gives_the_windows_bits(void **state) {
    enum { QUERIES = 150, KEYS = 1100, WINDOW = 530 };
    problem p = prompt(QUERIES, KEYS, TYPE), masked = p;
    p.desc.window = WINDOW;
    const float *want = attend_tensors(&p);
    bool *shown = allocate(QUERIES * KEYS, sizeof *shown);
    wh_tensor added = filled_tensor(TYPE, QUERIES * KEYS, -INFINITY);
    for (int i = 0; i < QUERIES; i++) {
        int first = i * KEYS + KEYS - QUERIES + i + 1 - WINDOW;
        memset(shown + first, true, WINDOW);
        set_elements(added, first, WINDOW, 0);
    }
    masked.desc.causal = false;
    masked.extras.mask = (wh_mask){.data = shown, .type = WH_BOOL};
    assert_same_bits(attend_everywhere(&masked), want, p.outputs);
    masked.extras.mask = (wh_mask){.data = added.data, .type = TYPE};
    assert_same_bits(attend_everywhere(&masked), want, p.outputs);
}

static void each_head_may_scale_the_mask(void **state) {
    for (int seed = 300; seed < 320; seed++, free_all()) {
        problem p = problem_of(seed, TYPE);
        p.extras.mask_scales = random_tensor(WH_F32, p.desc.heads, 1).data;
        assert_accurate(&p);
    }
}

/* Where the CPU has no bf16 products, nothing is gained by rounding, and nothing is rounded. */
static void rounded_queries_give_the_bits_of_bf16_ones(void **state) {
    (void)state;
    problem p = prompt(20, 700, WH_BF16), wide = p;
    wide.q = filled_tensor(WH_F32, 20 * 4 * 16, 0);
    assert_ok(wh_convert(wide.q.data, WH_F32, p.q.data, WH_BF16, 20 * 4 * 16));
    wide.extras.round_queries = true;
    assert_same_bits(attend_everywhere(&wide), attend_tensors(&p), p.outputs);
}

static void every_size_and_layout_of_row_pages_gives_the_tensors_bits(void **state) {
    static const int sizes[] = {1, 4, 16, 48, 64, 256, 2000};
    problem p = prompt(30, 1111, TYPE);
    const float *want = attend_tensors(&p);
    for (int i = 0; i < 2 * COUNT(sizes); i++) {
        wh_row_pages pages = poisoned_row_pages(&p, sizes[i / 2], i % 2 ? HND : NHD);
        assert_source_gives(&p, &(wh_kv){.row_pages = &pages}, want);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_EACH_TYPE(any_combination_meets_the_accuracy_rule),
        IN_EACH_TYPE(any_combination_keeps_its_bits_in_chunks_and_on_threads),
        IN_EACH_TYPE(any_combination_hides_nan_from_the_rows_that_do_not_see_it),
        IN_EACH_TYPE(steep_alibi_slopes_meet_the_rule_far_into_a_sequence),
        IN_EACH_TYPE(a_mask_of_a_causal_window_gives_the_windows_bits),
        IN_EACH_TYPE(each_head_may_scale_the_mask),
        cmocka_unit_test_teardown(rounded_queries_give_the_bits_of_bf16_ones, clean_up),
        IN_EACH_TYPE(every_size_and_layout_of_row_pages_gives_the_tensors_bits),
    };
    return RUN_TESTS(tests);
}
