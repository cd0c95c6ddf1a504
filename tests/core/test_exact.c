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

static bool is_near(double got, double want) {
    return got == want || fabs(got - want) <= 1e-6 * fmin(fabs(got), fabs(want));
}

/* Every element of output row i is the i-th number. A 0 must be met exactly. */
#define assert_rows(p, ...)                                                                        \
    do {                                                                                           \
        const double want_[] = {__VA_ARGS__};                                                      \
        const float *got_ = attend_everywhere(&(p));                                               \
        assert_int_equal((p).outputs, COUNT(want_) * (p).desc.value_dim);                          \
        for (int i_ = 0, row_; row_ = i_ / (p).desc.value_dim, i_ < (p).outputs; i_++)             \
            if (!is_near(got_[i_], want_[row_]))                                                   \
                fail_msg("row %d is %.9g, not %.9g", row_, got_[i_], want_[row_]);                 \
    } while (0)

static void a_query_that_sees_no_key_gives_zero(void **state) {
    problem p = counting((wh_attention_desc){.head_dim = 40, .queries = 2, .keys = 0}, TYPE);
    assert_rows(p, 0, 0);
    p = counting((wh_attention_desc){.queries = 3, .keys = 1, .causal = true}, TYPE);
    set_elements(p.v, 0, 1, 7);
    assert_rows(p, 0, 0, 7);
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
    };
    return RUN_TESTS(tests);
}
