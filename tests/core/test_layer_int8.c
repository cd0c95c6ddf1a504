/* int8 weights: their error against the unrounded weights, also with large models' outliers. */
#include "kernels/kernels.h"
#include "layer_support.h"
#include "nn/linear.h"

/* Rounding normal values to 8 bits costs 0.7% on each side of the product. */
#define TOLERANCE 0.013

static wh_arena arena;

static int free_arena(void **state) {
    wh_arena_free(&arena);
    return clean_up_layers(state);
}

typedef struct product {
    int outputs, inputs, rows;
    wh_weight w;
    float *x; /* [rows][inputs] */
} product;

static product random_product(wh_type type, int outputs, int inputs, int rows) {
    return (product){outputs, inputs, rows, random_weight(type, outputs, inputs),
                     random_floats(rows * inputs)};
}

/* weight = weight * factor + shift */
static void change_weight(const product *p, int output, int input, double factor, double shift) {
    const wh_weight *w = &p->w;
    int64_t at = output * (w->output_stride ? w->output_stride : p->inputs) +
                 input * (w->input_stride ? w->input_stride : 1);
    set_element((void *)w->data, w->type, at, element(w->data, w->type, at) * factor + shift);
}

static const wh_linear *pack(const product *p, int threads) {
    const wh_linear *linear;
    wh_linear_part part = {"W", p->w, p->outputs};
    assert_ok(
        wh_linear_create(&(wh_store){&arena, WH_INT8, threads}, &part, 1, p->inputs, &linear));
    return linear;
}

static float *apply(const product *p, const wh_linear *linear, int first, int rows, int threads) {
    float *y = filled_tensor(WH_F32, rows * p->outputs, NAN).data;
    size_t bytes = wh_linear_scratch_bytes(p->inputs, rows);
    wh_linear_apply(linear, p->x + first * p->inputs, rows, y,
                    memset(allocate(bytes, 1), 0xff, bytes), threads);
    return y;
}

static float *result_of(const product *p) { return apply(p, pack(p, 1), 0, p->rows, 1); }

static double *reference_of_product(const product *p) {
    const double *x = doubles_of((wh_tensor){p->x, WH_F32}, p->rows * p->inputs);
    return reference_linear(p->w, p->w.type, p->outputs, p->inputs, x, p->rows);
}

static void assert_product_is_close(const product *p, double tolerance) {
    assert_close(result_of(p), reference_of_product(p), p->rows * p->outputs, tolerance);
}

static void a_row_is_close_and_has_the_same_bits_whatever_the_batch_and_threads(void **state) {
    static const int sizes[][2] = {{1, 1}, {65, 127}, {3, 257}, {130, 496}, {17, 1031}, {64, 16}};
    for (int i = 0; i < COUNT(sizes); i++, free_arena(state)) {
        seed_random(i);
        product p = random_product(float_types[i % 3], sizes[i][0], sizes[i][1], 150);
        const float *all = result_of(&p);
        assert_close(all, reference_of_product(&p), p.rows * p.outputs, TOLERANCE);
        const wh_linear *linear = pack(&p, 3);
        for (int rows = 1; rows < 14; rows++)
            assert_same_bits(apply(&p, linear, rows, rows, 2), all + rows * p.outputs,
                             rows * p.outputs);
    }
}

/* The product of the largest weights with inputs whose quants are `first` and `second` at `place`
 * and after it, 127 in another pair, and otherwise 0. */
static float product_of_pair(const char *weights, int place, int first, int second) {
    enum { WIDTH = WH_MAX_GROUP };
    const wh_kernels *kernels = wh_chosen_kernels();
    wh_channel_stats stats = {0};
    float x[WIDTH], y[WH_TILE];
    for (int i = 0; i < WIDTH; i++) { /* the rotation is its own inverse */
        int pair = first + (i % 2 ? -second : second) + (i & 2 ? -127 : 127);
        x[i] = (float)(__builtin_parity(i & place) ? -pair : pair) / 16;
        stats.deviations[i] = 1;
    }
    _Alignas(WH_LINE) char quants[WIDTH * sizeof(float)];
    wh_quant_params params;
    kernels->quantize_inputs(&(wh_input_group){WH_INT8, WIDTH, &stats}, x, quants, &params);
    wh_panel panel = wh_panel_of(WH_INT8, WIDTH, WH_TILE);
    kernels->multiply(&(wh_product){1, 1, WIDTH, quants, .b = weights, .panel = &panel, .c = y,
                                    .use = WH_FOR_WEIGHTS, .params = &params,
                                    .column_scales = weights + panel.bytes});
    return y[0];
}

/* AVX2 adds two neighbours' products in 16 bits, which overflow once the inputs' sum passes 128. */
static void the_sums_of_the_largest_quants_are_exact(void **state) {
    (void)state;
    int bytes = wh_group_scales_offset(WH_INT8, WH_MAX_GROUP), place = 0;
    char *weights = memset(allocate(wh_group_bytes(WH_INT8, WH_MAX_GROUP), 1), 0xff, bytes);
    memcpy(weights + bytes, &(float){1}, sizeof(float));
    static const int pairs[][2] = {{127, 1}, {127, 2},   {2, 127},   {64, 64},
                                   {64, 65}, {127, 127}, {127, -127}};
    for (int i = 0; i < 10 * COUNT(pairs); i++, place = (place + 6) % WH_MAX_GROUP) {
        int sign = i % 2 ? -1 : 1, first = sign * pairs[i / 10][0],
            second = sign * pairs[i / 10][1];
        assert_true(product_of_pair(weights, place, first, second) ==
                    127.0f * (float)(first + second + 127));
    }
}

/* Trained models give such inputs small weights, so the other inputs still matter. Rounded with
 * one scale for 32 inputs, the outliers' neighbours would round to 0. */
static void inputs_a_thousand_times_the_rest_do_not_drown_them(void **state) {
    for (int size = 100; size <= 1000; size *= 10, free_arena(state)) {
        seed_random(size);
        product p = random_product(WH_BF16, 200, 1024, 4);
        for (int input = 7; input < p.inputs; input += 300) {
            for (int row = 0; row < p.rows; row++) p.x[row * p.inputs + input] = (float)size;
            for (int output = 0; output < p.outputs; output++)
                change_weight(&p, output, input, 1.0 / size, 0);
        }
        assert_product_is_close(&p, 1.2 * TOLERANCE);
    }
}

static void an_outlier_in_any_place_with_ordinary_weights_costs_nothing_more(void **state) {
    (void)state;
    seed_random(1);
    product p = random_product(WH_F32, 100, 576, 24);
    for (int row = 0; row < p.rows; row++) p.x[row * p.inputs + row * 25] = 1000;
    assert_product_is_close(&p, TOLERANCE);
}

/* As in gpt2's head: a huge input moves every logit alike, and only their differences count. */
static void weights_that_all_outputs_share_do_not_blur_their_differences(void **state) {
    (void)state;
    seed_random(2);
    product p = random_product(WH_F32, 300, 512, 1);
    p.x[40] = 300;
    for (int output = 0; output < p.outputs; output++) change_weight(&p, output, 40, 0.003, 0.3);
    float *got = result_of(&p);
    double *want = reference_of_product(&p);
    for (int output = 0; output < p.outputs; output++) got[output] -= 90, want[output] -= 90;
    assert_close(got, want, p.outputs, 1.5 * TOLERANCE);
}

static void inputs_that_are_all_alike_cost_nothing_more(void **state) {
    (void)state;
    seed_random(3);
    product p = random_product(WH_F32, 1000, 256, 2);
    for (int i = 0; i < p.rows * p.inputs; i++) p.x[i] += 10;
    assert_product_is_close(&p, TOLERANCE);
}

/* They have no deviation to divide by. The last case has nothing else. */
static void inputs_whose_weights_are_dead_or_constant_cost_nothing_more(void **state) {
    for (int step = 7; step >= 1; step -= 3, free_arena(state)) {
        seed_random(step);
        product p = random_product(WH_F32, 200, 300, 3);
        for (int input = 0; input < p.inputs; input += step)
            for (int output = 0; output < p.outputs; output++)
                change_weight(&p, output, input, 0, input % 2 * 0.05);
        assert_product_is_close(&p, TOLERANCE);
    }
}

static void a_huge_or_broken_output_leaves_the_others_alone(void **state) {
    static const double factors[] = {1e4, 0, NAN, INFINITY};
    for (int i = 0; i < COUNT(factors); i++, free_arena(state)) {
        seed_random(i);
        product p = random_product(WH_F32, 100, 300, 1);
        for (int input = 0; input < p.inputs; input++) change_weight(&p, 0, input, factors[i], 0);
        const float *got = result_of(&p);
        assert_int_equal(isfinite(got[0]) != 0, isfinite(factors[i]) != 0);
        assert_close(got + 1, reference_of_product(&p) + 1, p.outputs - 1, 1.2 * TOLERANCE);
    }
}

static void a_row_that_is_not_finite_spoils_only_itself(void **state) {
    (void)state;
    seed_random(4);
    product p = random_product(WH_F16, 70, 300, 4);
    const float *before = result_of(&p);
    p.x[299] = NAN;
    p.x[p.inputs] = INFINITY;
    const float *after = result_of(&p);
    for (int i = 0; i < 2 * p.outputs; i++) assert_false(isfinite(after[i]));
    assert_same_bits(after + 2 * p.outputs, before + 2 * p.outputs, 2 * p.outputs);
}

/* The larger one is packed in several bands. */
static void an_embedding_is_read_back_from_either_orientation(void **state) {
    static const int sizes[][2] = {{70, 300}, {2100, 1100}};
    for (int i = 0; i < 2 * COUNT(sizes); i++, free_arena(state)) {
        product p = {sizes[i / 2][0], sizes[i / 2][1]};
        int64_t count = p.outputs * p.inputs, pattern = 4099;
        float *data = allocate(count, sizeof *data), *values = random_floats(pattern);
        for (int64_t at = 0; at < count; at++) data[at] = values[at % pattern];
        p.w = (wh_weight){data, WH_F32, i % 2 ? 1 : p.inputs, i % 2 ? p.outputs : 1};
        const wh_linear *linear = pack(&p, 2);
        float *row = allocate_fenced(p.inputs * sizeof *row, FENCE_AFTER);
        double *want = allocate(p.inputs, sizeof *want);
        for (int output = p.outputs - 1; output >= 0; output -= 61) {
            wh_linear_get_rows(linear, &(int32_t){output}, 1, row, 1);
            for (int input = 0; input < p.inputs; input++)
                want[input] = data[output * p.w.output_stride + input * p.w.input_stride];
            assert_close(row, want, p.inputs, TOLERANCE);
        }
    }
}

static void whole_layers_are_close_to_their_equations(void **state) {
    for (int i = 0; i < 8; i++, free_arena(state)) {
        seed_random(i);
        wh_layer_desc desc = random_layer(float_types[i % 3], i % 2);
        wh_step_desc step = {.tokens = 20, .causal = true};
        const float *x = random_floats(step.tokens * desc.hidden);
        desc.weight_type = WH_F32;
        const double *want = reference_layer(&desc, &step, x);
        desc.weight_type = WH_INT8;
        assert_close(run_layer(make_layer(&desc), desc.hidden, step, x), want,
                     step.tokens * desc.hidden, 3 * TOLERANCE);
    }
}

#define TEST(test) cmocka_unit_test_teardown(test, free_arena)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_row_is_close_and_has_the_same_bits_whatever_the_batch_and_threads),
        TEST(the_sums_of_the_largest_quants_are_exact),
        TEST(inputs_a_thousand_times_the_rest_do_not_drown_them),
        TEST(an_outlier_in_any_place_with_ordinary_weights_costs_nothing_more),
        TEST(weights_that_all_outputs_share_do_not_blur_their_differences),
        TEST(inputs_that_are_all_alike_cost_nothing_more),
        TEST(inputs_whose_weights_are_dead_or_constant_cost_nothing_more),
        TEST(a_huge_or_broken_output_leaves_the_others_alone),
        TEST(a_row_that_is_not_finite_spoils_only_itself),
        TEST(an_embedding_is_read_back_from_either_orientation),
        TEST(whole_layers_are_close_to_their_equations),
    };
    return RUN_TESTS(tests);
}
