/* The public RoPE call, whose angles and rotation are the layer's too. */
#include "layer_support.h"

/* One head of one token, in place. */
static void turn(wh_rope rope, int32_t position, int head_dim, float *x) {
    wh_rope_desc desc = {
        .tokens = 1, .heads = 1, .head_dim = head_dim, .rope = rope, .positions = &position};
    assert_ok(wh_rope_apply(&desc, &(wh_tensor){.data = x}, &(wh_tensor){.data = x}));
}

static void the_style_chooses_the_pairs(void **state) {
    (void)state;
    float half[] = {1, 0, 0, 0}, interleaved[] = {1, 0, 0, 0};
    turn((wh_rope){.style = WH_ROPE_HALF}, 1, 4, half);
    turn((wh_rope){.style = WH_ROPE_INTERLEAVED}, 1, 4, interleaved);
    assert_close(half, (double[]){0.5403, 0, 0.8415, 0}, 4, 1e-4);
    assert_close(interleaved, (double[]){0.5403, 0.8415, 0, 0}, 4, 1e-4);
}

static void neighbouring_positions_stay_apart_where_a_float_type_would_merge_them(void **state) {
    (void)state;
    static const int32_t positions[] = {257, 2049, (1 << 24) + 1, WH_MAX_TOKENS - 1,
                                        -(1 << 24) - 1};
    for (int i = 0; i < COUNT(positions); i++) {
        float x[] = {1, 0};
        turn((wh_rope){.style = WH_ROPE_HALF}, positions[i], 2, x);
        assert_close(x, (double[]){cos(positions[i]), sin(positions[i])}, 2, 1e-6);
    }
}

static void theta_and_frequencies_count_at_long_positions(void **state) {
    (void)state;
    float by_theta[] = {0, 1, 0, 0}, by_frequencies[] = {0, 1, 0, 0};
    turn((wh_rope){WH_ROPE_HALF, .theta = 500000}, 8192, 4, by_theta);
    turn((wh_rope){WH_ROPE_HALF, .frequencies = (float[]){1, 0.125f}}, 8192, 4, by_frequencies);
    double angle = 8192 / sqrt(500000);
    assert_close(by_theta, (double[]){0, cos(angle), 0, sin(angle)}, 4, 1e-5);
    assert_close(by_frequencies, (double[]){0, cos(1024), 0, sin(1024)}, 4, 1e-6);
}

enum { BATCH = 4, HEADS = 5, TOKENS = 90, POSITIONS = 100 };

static wh_rope_tables tables_of(wh_rope rope, int padding) {
    int stride = rope.dims / 2 + padding;
    float *cosines = filled_tensor(WH_F32, POSITIONS * stride, NAN).data;
    float *sines = filled_tensor(WH_F32, POSITIONS * stride, NAN).data;
    for (int position = 0; position < POSITIONS; position++) {
        for (int i = 0; i < rope.dims / 2; i++) {
            double angle = position * pow(10000, -2.0 * i / rope.dims);
            cosines[position * stride + i] = (float)cos(angle);
            sines[position * stride + i] = (float)sin(angle);
        }
    }
    return (wh_rope_tables){cosines, sines, WH_F32, POSITIONS, padding ? stride : 0};
}

/* x is padded and heads come before tokens in it; out is packed. */
static void check_ragged_call(const wh_rope_desc *desc, wh_type x_type, wh_type out_type) {
    int dim = desc->head_dim, count = BATCH * HEADS * TOKENS * dim, row = 0, token = 0;
    wh_tensor x = random_tensor(x_type, count, 1), out = filled_tensor(out_type, count, NAN);
    x.token_stride = dim, x.head_stride = TOKENS * dim, x.batch_stride = HEADS * TOKENS * dim;
    assert_ok(wh_rope_apply(desc, &x, &out));
    double *want = allocate(count, sizeof *want);
    for (int b = 0; b < BATCH; b++) {
        for (int t = 0; t < desc->token_counts[b]; t++, token++) {
            for (int head = 0; head < HEADS; head++, row++) {
                int64_t at = b * x.batch_stride + head * x.head_stride + t * dim;
                for (int i = 0; i < dim; i++) want[row * dim + i] = element(x.data, x_type, at + i);
                reference_rope(desc->rope, desc->positions ? desc->positions[token] : t,
                               want + row * dim);
            }
        }
    }
    double tolerance = out_type == WH_F32 ? 3e-6 : out_type == WH_F16 ? 4e-4 : 3e-3;
    assert_true(relative_error(doubles_of(out, row * dim), want, row * dim) < tolerance);
    assert_true(isnan(element(out.data, out_type, row * dim)));
}

static void strided_ragged_tensors_of_any_type_turn_as_in_float64(void **state) {
    for (int seed = 0; seed < 36; seed++, clean_up(state)) {
        seed_random(seed);
        int32_t counts[BATCH] = {TOKENS, 0, 1, random_int(1, TOKENS)}, positions[BATCH * TOKENS];
        for (int i = 0; i < COUNT(positions); i++) positions[i] = random_int(0, POSITIONS - 1);
        wh_rope_desc desc = {.batch = BATCH, .token_counts = counts, .heads = HEADS};
        desc.head_dim = random_int(2, 130);
        desc.rope.style = random_int(WH_ROPE_HALF, WH_ROPE_INTERLEAVED);
        desc.rope.dims = 2 * random_int(1, desc.head_dim / 2);
        desc.threads = random_int(1, 3);
        if (seed & 1) desc.positions = positions;
        if (seed & 2) desc.tables = tables_of(desc.rope, random_int(0, 2));
        check_ragged_call(&desc, float_types[seed / 4 % 3], float_types[seed / 12]);
    }
}

static void tables_may_be_16_bit_and_may_scale(void **state) {
    wh_tensor cosines = filled_tensor(TYPE, 2, 0), sines = filled_tensor(TYPE, 2, 0);
    set_elements(cosines, 1, 1, 2);
    set_elements(sines, 1, 1, 0.5);
    wh_rope_desc desc = {.tokens = 1,
                         .heads = 1,
                         .head_dim = 3,
                         .rope = {WH_ROPE_HALF, .dims = 2},
                         .tables = {cosines.data, sines.data, TYPE, .positions = 2},
                         .positions = (int32_t[]){1}};
    wh_tensor x = {.data = (float[]){4, 6, 7}};
    assert_ok(wh_rope_apply(&desc, &x, &x));
    assert_close(x.data, (double[]){5, 14, 7}, 3, 0);
}

/* `change` edits a good description d, or the output. */
#define assert_bad(change, words)                                                                  \
    do {                                                                                           \
        wh_rope_desc d = good;                                                                     \
        wh_tensor out = x;                                                                         \
        change;                                                                                    \
        assert_fails(wh_rope_apply(&d, &x, &out), WH_INVALID, words);                              \
        assert_close(x.data, (double[]){1, 2, 3, 4}, 4, 0);                                        \
    } while (0)

static void a_bad_call_is_refused_before_anything_turns(void **state) {
    (void)state;
    const float table[] = {0, 0};
    const wh_tensor x = {.data = (float[]){1, 2, 3, 4}};
    const wh_rope_desc good = {.tokens = 2,
                               .heads = 1,
                               .head_dim = 2,
                               .rope.style = WH_ROPE_HALF,
                               .tables = {table, table, .positions = 2}};
    assert_bad(d.positions = ((int32_t[]){0, 2}), "position 2 is outside the tables");
    assert_bad(d.positions = ((int32_t[]){0, -1}), "position -1 is outside the tables");
    assert_bad(d.tables.positions = 1, "position 1 is outside the tables");
    assert_bad(d.tables.sines = NULL, "sines is NULL");
    assert_bad(d.tables.stride = -1, "tables.stride is -1");
    assert_bad(d.tables.type = WH_INT8, "tables.type is int8");
    assert_bad(d.rope.theta = 100, "either tables");
    assert_bad(d.rope.style = WH_ROPE_NONE, "rope.style is 0");
    assert_bad(d.head_dim = 1, "1 of 1 dimensions");
    assert_bad(d.heads = 0, "heads is 0");
    assert_bad(d.tokens = -2, "-2 tokens");
    assert_bad(out.data = NULL, "out has no data");
    assert_bad(out.token_stride = WH_BROADCAST, "WH_BROADCAST");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        LAYER_TEST(the_style_chooses_the_pairs),
        LAYER_TEST(neighbouring_positions_stay_apart_where_a_float_type_would_merge_them),
        LAYER_TEST(theta_and_frequencies_count_at_long_positions),
        LAYER_TEST(strided_ragged_tensors_of_any_type_turn_as_in_float64),
        IN_EACH_TYPE(tables_may_be_16_bit_and_may_scale),
        LAYER_TEST(a_bad_call_is_refused_before_anything_turns),
    };
    return RUN_TESTS(tests);
}
