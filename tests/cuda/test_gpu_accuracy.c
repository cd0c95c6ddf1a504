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
    static const int edges[] = {1, 64, 128, 256, 512, 1024}, shared[] = {H100, A100, RTX_4090};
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
    use_gpu(1, A100);
    for (int width = 64; width <= 256; width *= 2)
        check((wh_attention_desc){.heads = 2,
                                  .kv_heads = 1,
                                  .head_dim = width,
                                  .queries = 90,
                                  .keys = 140,
                                  .causal = true,
                                  .window = 70},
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
    use_gpu(1, TYPE == WH_F16 ? H100 : A100);
    p.desc.device = gpu;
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

/* The CPU's pages have the same codes, so they set the standard too. */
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
        ON_GPU_IN_BOTH_TYPES(every_kernel_meets_the_rule_in_prefill),
        ON_GPU_IN_BOTH_TYPES(a_latent_of_576_meets_the_rule),
        ON_GPU_IN_BOTH_TYPES(huge_scores_and_long_sums_stay_exact),
        ON_GPU_IN_BOTH_TYPES(a_nan_reaches_only_the_rows_that_see_it),
        ON_GPU_IN_BOTH_TYPES(int8_pages_meet_the_rule_with_outliers_in_their_keys),
    };
    return RUN_TESTS(tests);
}
