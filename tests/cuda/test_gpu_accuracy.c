/* The GPU's kernels against the float64 reference, on tensors, and on pages and row pages whose
 * unused slots are NaN. */
#include "gpu_support.h"

static void check(wh_attention_desc desc, wh_type type) {
    problem p = gpu_problem(desc, type);
    p.wants_lse = true;
    assert_accurate(&p);
    free_all();
}

static void random_ragged_batches_with_any_options_meet_the_rule(void **state) {
    static const int heads[][2] = {{71, 1}, {28, 4}, {6, 2}, {48, 2}, {4, 4}, {1, 1}, {9, 3}};
    static const int widths[] = {59, 80, 64, 128, 17, 40, 33, 100};
    static const int edges[] = {1, 64, 128, 256, 1024, 2048}, shared[] = {H100, A100, RTX_4090};
    for (int trial = TYPE == WH_BF16; trial < 42; trial += 2, free_all()) {
        seed_random(trial);
        use_gpu(random_int(1, 6), trial % COUNT(widths) % 2 ? H100 : RANDOM_OF(shared));
        int32_t queries[3], keys[3];
        const int *shape = heads[trial % COUNT(heads)];
        for (int b = 0; b < 3; b++) {
            keys[b] = RANDOM_OF(edges) + random_int(-1, 1);
            queries[b] = random_int(b == 0, 1 + 60 / shape[0]);
        }
        wh_attention_desc desc = {
            .heads = shape[0], .kv_heads = shape[1], .query_counts = queries, .key_counts = keys};
        desc.batch = random_int(1, 3);
        desc.head_dim = widths[trial / 2 % COUNT(widths)];
        desc.value_dim = random_int(0, 1) ? RANDOM_OF(widths) : 0;
        problem p = gpu_problem(desc, TYPE);
        if (p.desc.value_dim <= p.desc.head_dim && random_int(0, 2) == 0) make_latent(&p);
        add_random_options(&p);
        p.extras = (wh_extras){0};
        assert_accurate(&p);
    }
}

static void every_group_size_meets_the_rule(void **state) {
    use_gpu(1, H100);
    for (int group = 1; group <= 128; group += group < 72 ? 1 : 56)
        check((wh_attention_desc){.heads = 2 * group,
                                  .kv_heads = 2,
                                  .head_dim = 24,
                                  .queries = 1 + group % 3,
                                  .keys = 50,
                                  .causal = true},
              TYPE);
}

static void every_width_meets_the_rule(void **state) {
    for (int width = 1; width <= 256; width += width < 130 ? 1 : 7)
        check((wh_attention_desc){.heads = 8,
                                  .kv_heads = 1,
                                  .head_dim = width,
                                  .value_dim = width < 130 ? 131 - width : width,
                                  .queries = 2,
                                  .keys = 35},
              TYPE);
}

static void every_kernel_meets_the_rule_in_prefill(void **state) {
    use_gpu(1, model_gpu.shared_bytes);
    for (int width = 64; width <= 256; width *= 2)
        check((wh_attention_desc){.heads = 2,
                                  .kv_heads = 1,
                                  .head_dim = width,
                                  .queries = 90,
                                  .keys = 400,
                                  .causal = true,
                                  .window = 270},
              TYPE);
}

static void a_latent_of_576_meets_the_rule(void **state) {
    problem p = gpu_problem((wh_attention_desc){.heads = 20,
                                                .kv_heads = 1,
                                                .head_dim = 576,
                                                .value_dim = 512,
                                                .queries = 2,
                                                .keys = 560,
                                                .causal = true},
                            TYPE);
    make_latent(&p);

    assert_accurate(&p);
}

static void huge_scores_and_long_sums_stay_exact(void **state) {
    problem p = gpu_problem(
        (wh_attention_desc){.heads = 1, .head_dim = 64, .queries = 1, .keys = 4096}, TYPE);
    set_elements(p.q, 0, 64, 256);
    set_elements(p.k, 0, 4096 * 64, -256);
    set_elements(p.v, 0, 4096 * 64, 64);
    const float *out = attend_tensors(&p);
    for (int i = 0; i < 64; i++) assert_true(out[i] == 64);
}

static void a_nan_reaches_only_the_rows_that_see_it(void **state) {
    enum { KEY = 70, WINDOW = 20, DIM = 64 };
    problem p = gpu_problem((wh_attention_desc){.heads = 1,
                                                .head_dim = DIM,
                                                .queries = 130,
                                                .keys = 130,
                                                .causal = true,
                                                .window = WINDOW},
                            TYPE);
    const float *clean = attend_tensors(&p);
    for (int side = 0; side < 2; side++) {
        set_elements(side ? p.k : p.v, KEY * DIM + 5, 1, side ? NAN : INFINITY);
        const float *out = attend_everywhere(&p);
        for (int i = 0; i < 130; i++)
            if (i >= KEY && i < KEY + WINDOW) assert_false(isfinite(out[i * DIM + 5]));
            else assert_same_bits(out + i * DIM, clean + i * DIM, DIM);
    }
}

static void a_quantized_nan_reaches_only_the_rows_that_see_it(void **state) {
    enum { KEY = 70, TOKENS = 100, DIM = 32 };
    problem p = gpu_problem(
        (wh_attention_desc){
            .heads = 1, .head_dim = DIM, .queries = TOKENS, .keys = TOKENS, .causal = true},
        TYPE);
    p.page_key_type = p.page_value_type = WH_INT8;
    const float *outs[2];
    for (int i = 0; i < 2; i++) {
        wh_pages pages = poisoned_pages(&p);
        outs[i] = attend(&p, &(wh_kv){.pages = &pages});
        set_elements(p.v, KEY * DIM + 5, 1, NAN);
    }
    assert_same_bits(outs[0], outs[1], KEY * DIM);
    for (int i = KEY; i < TOKENS; i++) assert_true(isnan(outs[1][i * DIM + 5]));
}

/* Each row's largest score is far above its others, so that its output is that key's value. */
static void scores_of_any_size_pick_their_largest(void **state) {
    enum { KEYS = 300, DIM = 8, BEST = 200 };
    for (int digits = 2; digits <= 14; digits++) {
        problem p = gpu_problem((wh_attention_desc){.heads = 1,
                                                    .head_dim = DIM,
                                                    .queries = 1,
                                                    .keys = KEYS,
                                                    .scale = powf(10, (float)digits)},
                                TYPE);
        set_elements(p.q, 0, DIM, 3);
        set_elements(p.k, BEST * DIM, DIM, 7);
        const float *out = attend_tensors(&p);
        for (int i = 0; i < DIM; i++)
            assert_true(fabs(out[i] / element(p.v.data, TYPE, BEST * DIM + i) - 1) < 1e-5);
    }
}

/* The CPU's pages have the same quants, so they set the standard too. */
static void int8_pages_meet_the_rule_with_outliers_in_their_keys(void **state) {
    static const int widths[][3] = {{64, 64}, {128, 128},   {80, 40},     {256, 250},
                                    {33, 7},  {100, 48, 1}, {576, 512, 1}};
    for (int i = 0; i < COUNT(widths); i++, free_all()) {
        int width = widths[i][0];
        problem p = gpu_problem((wh_attention_desc){.heads = 8,
                                                    .kv_heads = 2,
                                                    .head_dim = width,
                                                    .value_dim = widths[i][1],
                                                    .queries = 3,
                                                    .keys = 150,
                                                    .causal = true},
                                TYPE);
        for (int row = 0; row < 300; row++) set_elements(p.k, (row + 1) * width - 1, 1, 600);
        if (widths[i][2]) make_latent(&p);
        p.page_key_type = p.page_value_type = WH_INT8;
        double *want = reference_of(&p, WH_TYPE_DEFAULT, NULL), errors[2];
        for (int on_cpu = 0; on_cpu < 2; on_cpu++) {
            p.desc.device = on_cpu ? NULL : gpu;
            wh_pages pages = poisoned_pages(&p);
            wh_tensor out = {attend(&p, &(wh_kv){.pages = &pages})};
            errors[on_cpu] = relative_error(doubles_of(out, p.outputs), want, p.outputs);
        }
        if (!(errors[0] < 2e-2 && errors[0] < 1.2 * errors[1]))
            fail_msg("width %d: the error is %g, and the CPU's %g", width, errors[0], errors[1]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_GPU_IN_BOTH_TYPES(random_ragged_batches_with_any_options_meet_the_rule),
        ON_GPU(every_group_size_meets_the_rule),
        ON_GPU(every_width_meets_the_rule),
        ON_EACH_GPU(every_kernel_meets_the_rule_in_prefill),
        ON_EACH_GPU(a_latent_of_576_meets_the_rule),
        ON_GPU_IN_BOTH_TYPES(huge_scores_and_long_sums_stay_exact),
        ON_EACH_GPU(a_nan_reaches_only_the_rows_that_see_it),
        ON_EACH_GPU(a_quantized_nan_reaches_only_the_rows_that_see_it),
        ON_GPU_IN_BOTH_TYPES(scores_of_any_size_pick_their_largest),
        ON_EACH_GPU(int8_pages_meet_the_rule_with_outliers_in_their_keys),
    };
    return RUN_TESTS(tests);
}
