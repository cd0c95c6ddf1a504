/* The weight matrices on their own, at sizes that a test's layer does not reach. */
#include "layer_support.h"
#include "nn/linear.h"

static wh_arena arena;

static int free_arena(void **state) {
    wh_arena_free(&arena);
    return clean_up(state);
}

static const wh_linear *pack(wh_weight weight, int outputs, int inputs) {
    const wh_linear *linear;
    wh_linear_part part = {"W", weight, outputs};
    assert_ok(wh_linear_create(&(wh_store){&arena, weight.type, 2}, &part, 1, inputs, &linear));
    return linear;
}

static float *apply(const wh_linear *linear, int outputs, int inputs, const float *x, int rows,
                    int threads) {
    float *y = filled_tensor(WH_F32, rows * outputs, NAN).data;
    size_t bytes = wh_linear_scratch_bytes(inputs, rows);
    wh_linear_apply(linear, x, rows, y, memset(allocate(bytes, 1), 0xff, bytes), threads);
    return y;
}

static void a_row_is_right_and_has_the_same_bits_in_any_batch(void **state) {
    enum { ROWS = 150 };
    static const int sizes[][2] = {{1, 1}, {65, 127}, {3, 257}, {130, 514}, {17, 1031}};
    for (int i = 0; i < 3 * COUNT(sizes); i++, free_arena(state)) {
        seed_random(i);
        int outputs = sizes[i / 3][0], inputs = sizes[i / 3][1];
        wh_weight w = random_weight(float_types[i % 3], outputs, inputs);
        const wh_linear *linear = pack(w, outputs, inputs);
        wh_tensor x = random_tensor(WH_BF16, ROWS * inputs, 1); /* exact as any operand */
        float *floats = allocate(ROWS * inputs, sizeof *floats);
        assert_ok(wh_convert(floats, WH_F32, x.data, x.type, ROWS * inputs));
        const float *all = apply(linear, outputs, inputs, floats, ROWS, 1);
        const double *want =
            reference_linear(w, w.type, outputs, inputs, doubles_of(x, ROWS * inputs), ROWS);
        assert_close(all, want, ROWS * outputs, 1e-6);
        for (int rows = 1; rows < 16; rows++)
            assert_same_bits(apply(linear, outputs, inputs, floats + rows * inputs, rows, 2),
                             all + rows * outputs, rows * outputs);
    }
}

/* Two parts of one size, as a gate and its partner are, have their tiles interleaved. */
static void stacked_parts_keep_their_order_with_or_without_a_bias(void **state) {
    enum { OUTPUTS = 144, INPUTS = 900, ROWS = 40 };
    static const wh_type types[] = {WH_F32, WH_BF16, WH_INT8};
    for (int i = 0; i < 2 * COUNT(types); i++, free_arena(state)) {
        seed_random(i);
        wh_linear_part parts[] = {{"gate", random_weight(WH_BF16, OUTPUTS, INPUTS), OUTPUTS},
                                  {"up", random_weight(WH_BF16, OUTPUTS, INPUTS), OUTPUTS}};
        parts[0].weight.bias = NULL;
        parts[1].weight.bias = i % 2 ? random_floats(OUTPUTS) : NULL;
        parts[1].weight.bias_type = WH_F32;
        const wh_linear *linear;
        assert_ok(
            wh_linear_create(&(wh_store){&arena, types[i / 2], 2}, parts, 2, INPUTS, &linear));
        wh_tensor x = random_tensor(WH_F32, ROWS * INPUTS, 1);
        const float *all = apply(linear, 2 * OUTPUTS, INPUTS, x.data, ROWS, 2);
        for (int part = 0; part < 2; part++) {
            const double *want = reference_linear(parts[part].weight, WH_BF16, OUTPUTS, INPUTS,
                                                  doubles_of(x, INPUTS), 1);
            assert_close(all + part * OUTPUTS, want, OUTPUTS, 0.015);
        }
        for (int rows = 1; rows < ROWS; rows *= 3)
            assert_same_bits(apply(linear, 2 * OUTPUTS, INPUTS, x.data, rows, 1), all,
                             rows * 2 * OUTPUTS);
    }
}

/* One running sum over this depth has an error of 2e-6. */
static void the_error_of_a_deep_f32_product_stays_small(void **state) {
    (void)state;
    enum { INPUTS = 14336, OUTPUTS = 32, ROWS = 4 };
    seed_random(0);
    wh_weight w = random_weight(WH_F32, OUTPUTS, INPUTS);
    wh_tensor x = random_tensor(WH_F32, ROWS * INPUTS, 1);
    assert_close(apply(pack(w, OUTPUTS, INPUTS), OUTPUTS, INPUTS, x.data, ROWS, 1),
                 reference_linear(w, WH_F32, OUTPUTS, INPUTS, doubles_of(x, ROWS * INPUTS), ROWS),
                 ROWS * OUTPUTS, 5e-7);
}

static size_t evicted_bytes, largest_eviction;

/* Wipes the bytes, which would show if they had not been copied yet. */
static void wipe(const void *data, size_t bytes) {
    memset((void *)data, 0xff, bytes);
    evicted_bytes += bytes;
    largest_eviction = bytes > largest_eviction ? bytes : largest_eviction;
}

static void a_large_matrix_is_evicted_piece_by_piece_as_it_is_copied(void **state) {
    enum { INPUTS = 3001, OUTPUTS = 3011 };
    for (int transposed = 0; transposed < 2; transposed++, free_arena(state)) {
        uint16_t *data = allocate(INPUTS * OUTPUTS, sizeof *data);
        for (int i = 0; i < INPUTS * OUTPUTS; i++) data[i] = 0x3000 + i % 4093;
        wh_weight w = {data, WH_BF16, transposed ? 1 : INPUTS, transposed ? OUTPUTS : 1,
                       .evict = wipe};
        evicted_bytes = largest_eviction = 0;
        const wh_linear *linear = pack(w, OUTPUTS, INPUTS);
        assert_int_equal(evicted_bytes, INPUTS * OUTPUTS * sizeof *data);
        assert_in_range(largest_eviction, 1, 9 << 20);
        for (int output = 0; output < OUTPUTS; output += 35) {
            float row[INPUTS];
            wh_linear_get_rows(linear, &(int32_t){output}, 1, row, 1);
            for (int i = 0; i < INPUTS; i++) {
                uint16_t bits = 0x3000 + (output * w.output_stride + i * w.input_stride) % 4093;
                assert_true(row[i] == element(&bits, WH_BF16, 0));
            }
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(a_row_is_right_and_has_the_same_bits_in_any_batch, free_arena),
        cmocka_unit_test_teardown(stacked_parts_keep_their_order_with_or_without_a_bias,
                                  free_arena),
        cmocka_unit_test_teardown(the_error_of_a_deep_f32_product_stays_small, free_arena),
        cmocka_unit_test_teardown(a_large_matrix_is_evicted_piece_by_piece_as_it_is_copied,
                                  free_arena),
    };
    return RUN_TESTS(tests);
}
