/* Calls whose answers are known exactly. With Q = 0 a query gives the mean of the values that it
 * sees, so V[j] = j shows which those were. */
#include "support.h"

/* One sequence with Q = 0 and V[j] = j. */
static problem counting(wh_attention_desc desc, wh_type type) {
    if (!desc.heads) desc.heads = 1;
    if (!desc.head_dim) desc.head_dim = 1;
    problem p = make_problem(desc, type);
    set_elements(p.q, 0, p.queries * desc.heads * desc.head_dim, 0);
    int row = p.desc.kv_heads * p.desc.value_dim;
    for (int j = 0; j < p.keys; j++) set_elements(p.v, j * row, row, j);
    return p;
}

/* Zero and infinity must be met exactly. */
static bool is_near(double got, double want) {
    return got == want || fabs(got - want) <= 1e-6 * fmin(fabs(got), fabs(want));
}

/* Whether every element of output row i, or else its log-sum-exp, is want[i]. */
static bool gives(problem p, bool lses, const double *want, size_t want_bytes) {
    p.wants_lse = lses;
    const float *got = attend_everywhere(&p) + (lses ? p.outputs : 0);
    int width = lses ? 1 : p.desc.value_dim, rows = (int)p.queries * p.desc.heads;
    assert_int_equal(want_bytes, rows * sizeof *want);
    for (int i = 0; i < rows * width; i++) {
        if (is_near(got[i], want[i / width])) continue;
        print_error("row %d is %.9g, not %.9g\n", i / width, got[i], want[i / width]);
        return false;
    }
    return true;
}

#define NUMBERS(...) (double[]){__VA_ARGS__}, sizeof((double[]){__VA_ARGS__})
#define assert_rows(p, ...) assert_true(gives(p, false, NUMBERS(__VA_ARGS__)))
#define assert_lses(p, ...) assert_true(gives(p, true, NUMBERS(__VA_ARGS__)))

static void a_query_that_sees_no_key_gives_zero(void **state) {
    problem p = counting((wh_attention_desc){.head_dim = 40, .queries = 2, .keys = 0}, TYPE);
    assert_rows(p, 0, 0);
    assert_lses(p, -INFINITY, -INFINITY);
    p = counting((wh_attention_desc){.queries = 3, .keys = 1, .causal = true}, TYPE);
    set_elements(p.v, 0, 1, 7);
    assert_rows(p, 0, 0, 7);
    assert_lses(p, -INFINITY, -INFINITY, 0);
    p = counting((wh_attention_desc){.batch = 3, .queries = 1, .key_counts = (int32_t[]){2, 0, 3}},
                 TYPE);
    assert_rows(p, 0.5, 0, 3);
}

static void very_negative_logits_still_count(void **state) {
    problem p = counting((wh_attention_desc){.queries = 1, .keys = 2}, TYPE);
    set_elements(p.q, 0, 1, 256);
    set_elements(p.k, 0, 2, -256);
    set_elements(p.v, 0, 1, 3);
    assert_rows(p, 2);
    assert_lses(p, -65536 + M_LN2);
    p.desc.scale = 1e15f;
    assert_rows(p, 2);
}

static void one_large_logit_wins_in_any_segment(void **state) {
    for (int winner = 0; winner < 2100; winner += 511) {
        problem p = counting((wh_attention_desc){.queries = 1, .keys = 2100}, TYPE);
        set_elements(p.q, 0, 1, 256);
        set_elements(p.k, winner, 1, 256);
        assert_rows(p, round_to(TYPE, winner));
    }
}

static void causal_queries_align_with_the_last_key(void **state) {
    problem p = counting((wh_attention_desc){.queries = 2, .keys = 5, .causal = true}, TYPE);
    assert_rows(p, 1.5, 2);
    p.desc.causal = false;
    assert_rows(p, 2, 2);
}

static void neighbouring_heads_share_a_kv_head(void **state) {
    problem p =
        counting((wh_attention_desc){.heads = 6, .kv_heads = 2, .queries = 1, .keys = 3}, TYPE);
    for (int i = 0; i < 3 * 2; i++) set_elements(p.v, i, 1, i % 2);
    assert_rows(p, 0, 0, 0, 1, 1, 1);
}

static void scores_do_not_overflow_16_bits(void **state) {
    problem p = counting((wh_attention_desc){.head_dim = 64, .queries = 1, .keys = 4}, TYPE);
    set_elements(p.q, 0, 64, 32);
    set_elements(p.k, 0, 4 * 64, 32);
    assert_rows(p, 1.5);
    /* A lead of 8 in a dot product of 65536, which 16 bits would lose. */
    p.desc.scale = 16;
    set_elements(p.k, 2 * 64, 1, 32.25);
    assert_rows(p, 2);
}

static void sums_neither_overflow_nor_stick_in_16_bits(void **state) {
    problem p = counting((wh_attention_desc){.queries = 1, .keys = 1024}, TYPE);
    set_elements(p.v, 0, 1024, 64);
    assert_rows(p, 64);
    p = counting((wh_attention_desc){.queries = 1, .keys = 4096}, TYPE);
    set_elements(p.v, 0, 4096, 1);
    assert_rows(p, 1);
}

static void the_scale_is_the_one_given_and_not_the_widths(void **state) {
    problem p = counting((wh_attention_desc){.head_dim = 576, .queries = 1, .keys = 2}, TYPE);
    set_elements(p.q, 0, 1, 1);
    set_elements(p.k, 0, 1, 1);
    set_elements(p.k, 576, 1, 0);
    p.desc.scale = (float)M_LN2; /* the weights are 2 and 1 */
    assert_rows(p, 1 / 3.0);
}

static void an_offset_places_the_queries_anywhere(void **state) {
    problem p = counting((wh_attention_desc){.queries = 2, .keys = 5, .causal = true}, TYPE);
    int32_t offset = 0;
    p.desc.query_offsets = &offset;
    assert_rows(p, 0, 0.5);
    offset = -1;
    assert_lses(p, -INFINITY, 0);
    offset = -WH_MAX_TOKENS;
    assert_lses(p, -INFINITY, -INFINITY);
    offset = WH_MAX_TOKENS;
    assert_rows(p, 2, 2);
    p.desc.window = INT32_MAX;
    assert_rows(p, 2, 2);
    offset = 5;
    p.desc.window = 2;
    assert_rows(p, 4, 0);
}

static void a_window_counts_the_querys_own_token(void **state) {
    problem p =
        counting((wh_attention_desc){.queries = 4, .keys = 4, .causal = true, .window = 2}, TYPE);
    assert_rows(p, 0, 0.5, 1.5, 2.5);
    p.desc.window = 1;
    assert_rows(p, 0, 1, 2, 3);
    p.desc.causal = false; /* it hides only earlier keys */
    assert_rows(p, 1.5, 2, 2.5, 3);
}

static void a_fully_masked_row_gives_zero(void **state) {
    problem p = counting((wh_attention_desc){.queries = 3, .keys = 2}, TYPE);
    wh_tensor added = filled_tensor(TYPE, 6, 0);
    set_elements(added, 2, 3, -INFINITY);
    const wh_mask masks[] = {{.data = (bool[]){1, 1, 0, 0, 0, 1}, .type = WH_BOOL},
                             {.data = added.data, .type = TYPE}};
    for (int m = 0; m < COUNT(masks); m++) {
        p.extras.mask = masks[m];
        assert_rows(p, 0.5, 0, 1);
        assert_lses(p, M_LN2, -INFINITY, 0);
    }
}

/* Hugging Face's masks hold the type's lowest finite number where others hold -infinity. */
static void the_lowest_finite_mask_value_is_only_a_number(void **state) {
    double lowest = TYPE == WH_F16 ? -65504 : TYPE == WH_BF16 ? -0x1.fep127 : -0x1.fffffep127;
    problem p = counting((wh_attention_desc){.head_dim = 64, .queries = 2, .keys = 3}, TYPE);
    wh_tensor added = filled_tensor(TYPE, 6, lowest);
    set_elements(added, 2, 1, 0);
    p.extras.mask = (wh_mask){.data = added.data, .type = TYPE};
    assert_rows(p, 2, 1);
}

static void a_narrow_mask_lays_a_tree_over_the_last_keys(void **state) {
    /* Draft 0 is the root, drafts 1 and 2 are its children, and draft 3 is a child of 2. */
    static const bool tree[4][4] = {{1, 0, 0, 0}, {1, 1, 0, 0}, {1, 0, 1, 0}, {1, 0, 1, 1}};
    problem p = counting(
        (wh_attention_desc){.batch = 2, .queries = 4, .key_counts = (int32_t[]){4, 6}}, TYPE);
    p.extras.mask = (wh_mask){.data = tree, .type = WH_BOOL, .width = 4};
    assert_rows(p, 0, 0.5, 1, 5 / 3.0, 5, 5.5, 23 / 4.0, 32 / 5.0);
}

static void the_softcap_comes_after_the_scale_and_before_the_mask(void **state) {
    problem p = counting((wh_attention_desc){.queries = 1, .keys = 2, .softcap = 1}, TYPE);
    set_elements(p.v, 1, 1, 1000);
    p.extras.mask = (wh_mask){.data = (bool[]){1, 0}, .type = WH_BOOL};
    assert_rows(p, 0);
    p.extras.mask = (wh_mask){.data = (float[]){5, -INFINITY}};
    assert_lses(p, 5);
    set_elements(p.q, 0, 1, 8);
    set_elements(p.k, 0, 1, 1);
    p.desc.scale = 0.25f;
    p.desc.softcap = 3;
    assert_lses(p, 3 * tanh(2 / 3.0) + 5);
}

static void alibi_counts_the_distance_in_both_directions(void **state) {
    problem p =
        counting((wh_attention_desc){.heads = 2, .kv_heads = 1, .queries = 1, .keys = 4}, TYPE);
    p.desc.query_offsets = &(int32_t){1};
    p.desc.softcap = 0.1f; /* which comes first, and so does not cap the bias */
    p.extras.alibi_slopes = (float[]){(float)M_LN2, 0};
    assert_rows(p, (1 + 2 * 0.5 + 3 * 0.25) / 2.25, 1.5);
    assert_lses(p, log(2.25), log(4));
}

static void a_sink_takes_weight_and_adds_no_value(void **state) {
    problem p =
        counting((wh_attention_desc){.heads = 4, .kv_heads = 1, .queries = 1, .keys = 3}, TYPE);
    p.desc.scale = 0.01f; /* which does not apply to sinks */
    p.extras.sinks = (float[]){logf(3), -INFINITY, -1000, 1000};
    assert_rows(p, 0.5, 1, 1, 0);
    assert_lses(p, log(6), log(3), log(3), 1000);
    p.extras.mask = (wh_mask){.data = (bool[]){0, 0, 0}, .type = WH_BOOL};
    assert_rows(p, 0, 0, 0, 0);
    assert_lses(p, log(3), -INFINITY, -1000, 1000);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_EACH_TYPE(a_query_that_sees_no_key_gives_zero),
        IN_EACH_TYPE(very_negative_logits_still_count),
        IN_EACH_TYPE(one_large_logit_wins_in_any_segment),
        IN_EACH_TYPE(causal_queries_align_with_the_last_key),
        IN_EACH_TYPE(neighbouring_heads_share_a_kv_head),
        IN_EACH_TYPE(scores_do_not_overflow_16_bits),
        IN_EACH_TYPE(sums_neither_overflow_nor_stick_in_16_bits),
        IN_EACH_TYPE(the_scale_is_the_one_given_and_not_the_widths),
        IN_EACH_TYPE(an_offset_places_the_queries_anywhere),
        IN_EACH_TYPE(a_window_counts_the_querys_own_token),
        IN_EACH_TYPE(a_fully_masked_row_gives_zero),
        IN_EACH_TYPE(the_lowest_finite_mask_value_is_only_a_number),
        IN_EACH_TYPE(a_narrow_mask_lays_a_tree_over_the_last_keys),
        IN_EACH_TYPE(the_softcap_comes_after_the_scale_and_before_the_mask),
        IN_EACH_TYPE(alibi_counts_the_distance_in_both_directions),
        IN_EACH_TYPE(a_sink_takes_weight_and_adds_no_value),
    };
    return RUN_TESTS(tests);
}
