/* The layer against its equations in float64, and against itself. */
#include "layer_support.h"

/* Seeds alternate between plain and latent layers, and go through the types. */
static wh_layer_desc layer_of_seed(int seed) {
    seed_random(seed);
    return random_layer(float_types[seed / 2 % 3], seed % 2);
}

/* Feeds one sequence in chunks of random sizes. */
static float *run_in_chunks(const wh_layer *layer, int hidden, wh_step_desc step, const float *x) {
    int total = step.tokens;
    float *y = allocate(total, hidden * sizeof *y);
    for (int done = 0; done < total; done += step.tokens) {
        step.tokens = random_int(1, random_int(0, 1) ? 14 : 160);
        step.tokens = step.tokens < total - done ? step.tokens : total - done;
        step.threads = random_int(1, 3);
        memcpy(y + done * hidden, run_layer(layer, hidden, step, x + done * hidden),
               step.tokens * hidden * sizeof *y);
    }
    return y;
}

static void ragged_batches_without_a_cache_follow_the_equations(void **state) {
    for (int seed = 0; seed < 36; seed++, clean_up_layers(state)) {
        wh_layer_desc d = layer_of_seed(seed);
        int32_t counts[] = {random_int(1, 70), 0, 1, random_int(2, 9)};
        wh_step_desc step = {.batch = 4, .token_counts = counts, .causal = random_int(0, 1)};
        const float *x = random_floats(80 * d.hidden);
        const float *y = run_layer(make_layer(&d), d.hidden, step, x);
        for (int b = 0, at = 0; b < step.batch; at += counts[b++] * d.hidden) {
            step.tokens = counts[b];
            assert_close(y + at, reference_layer(&d, &step, x + at), counts[b] * d.hidden,
                         tolerance_of(d.q.type, WH_F32));
        }
    }
}

static void every_weight_type_and_cache_type_follows_the_equations(void **state) {
    for (int seed = 0; seed < 54; seed++, clean_up_layers(state)) {
        wh_layer_desc d = layer_of_seed(seed);
        d.weight_type = float_types[seed / 6 % 3];
        wh_type cache_type = float_types[seed / 18];
        wh_layer *layer = make_layer(&d);
        wh_step_desc step = {.tokens = random_int(1, 80), .causal = true};
        step.sequences = make_sequences(cache_for(layer, cache_type), 1);
        const float *x = random_floats(step.tokens * d.hidden);
        assert_close(run_in_chunks(layer, d.hidden, step, x), reference_layer(&d, &step, x),
                     step.tokens * d.hidden, tolerance_of(d.weight_type, cache_type));
        assert_int_equal(wh_sequence_length(step.sequences[0]), step.tokens);
    }
}

static void an_int8_cache_is_close_and_gives_the_same_bits_in_any_chunks(void **state) {
    for (int seed = 0; seed < 8; seed++, clean_up_layers(state)) {
        wh_layer_desc d = layer_of_seed(seed);
        wh_layer *layer = make_layer(&d);
        wh_step_desc step = {.tokens = 90, .causal = true};
        step.sequences = make_sequences(cache_for(layer, WH_INT8), 2);
        const float *x = random_floats(90 * d.hidden), *y = run_layer(layer, d.hidden, step, x);
        assert_close(y, reference_layer(&d, &step, x), 90 * d.hidden, 2e-2);
        step.sequences++;
        assert_same_bits(run_in_chunks(layer, d.hidden, step, x), y, 90 * d.hidden);
    }
}

static void default_sizes_are_those_of_mha_with_rope_on_the_whole_head(void **state) {
    (void)state;
    seed_random(0);
    wh_layer_desc full =
        with_weights((wh_layer_desc){.hidden = 48, .heads = 3, .rope.style = WH_ROPE_HALF}, WH_F32);
    wh_layer_desc sparse = full;
    sparse.kv_heads = sparse.head_dim = sparse.value_dim = 0;
    wh_step_desc step = {.tokens = 5};
    const float *x = random_floats(5 * 48);
    assert_close(run_layer(make_layer(&sparse), 48, step, x), reference_layer(&full, &step, x),
                 5 * 48, 1e-5);
}

static void deepseeks_sizes_cache_576_values_a_token(void **state) {
    (void)state;
    seed_random(0);
    wh_layer_desc d = with_weights((wh_layer_desc){.hidden = 64,
                                                   .heads = 3,
                                                   .head_dim = 192,
                                                   .value_dim = 128,
                                                   .latent = &(wh_latent){.kv.rank = 512},
                                                   .rope = {WH_ROPE_INTERLEAVED, .dims = 64}},
                                   WH_F32);
    wh_layer *layer = make_layer(&d);
    wh_cache *cache = cache_for(layer, WH_F32);
    wh_step_desc step = {.tokens = 64, .sequences = make_sequences(cache, 1), .causal = true};
    const float *x = random_floats(64 * 64);
    assert_close(run_in_chunks(layer, 64, step, x), reference_layer(&d, &step, x), 64 * 64, 1e-5);
    assert_int_equal(wh_cache_get_usage(cache).live_bytes, 64 * 576 * sizeof(float));
}

static void windows_softcaps_sinks_and_slopes_follow_the_equations(void **state) {
    static const float slopes[] = {0.5f, 0.25f, 0.1f, 0.05f, 0.02f, 0.01f, 0.3f, 0.2f, 0};
    for (int seed = 2; seed < 32; seed++, clean_up_layers(state)) {
        seed_random(seed);
        wh_layer_desc d = random_layer(WH_F32, seed & 1);
        d.window = seed & 2 ? random_int(1, 70) : 0;
        d.softcap = seed & 4 ? 1.5f : 0;
        d.sinks = seed & 8 ? random_floats(d.heads) : NULL;
        d.alibi_slopes = seed & 16 ? slopes : NULL;
        wh_layer *layer = make_layer(&d);
        wh_cache *cache = make_cache((wh_cache_desc){
            .shape = wh_layer_kv_shape(layer), .window = d.window, .max_tokens = 512});
        wh_step_desc step = {.tokens = d.window + 80, .causal = true};
        step.sequences = make_sequences(cache, 1);
        const float *x = random_floats(step.tokens * d.hidden);
        assert_close(run_in_chunks(layer, d.hidden, step, x), reference_layer(&d, &step, x),
                     step.tokens * d.hidden, 1e-5);
    }
}

static void head_norms_and_ropes_gain_follow_the_equations(void **state) {
    for (int seed = 0; seed < 20; seed++, clean_up_layers(state)) {
        seed_random(seed);
        wh_layer_desc d = random_layer(WH_F32, seed >= 16);
        d.q_norm = !d.latent && seed & 1 ? random_floats(d.head_dim) : NULL;
        d.k_norm = !d.latent && seed & 2 ? random_floats(d.head_dim) : NULL;
        d.norm_epsilon = seed & 4 ? 0.3f : 0;
        d.rope_gain = seed >= 8 ? 1.4f : 0;
        wh_step_desc step = {.tokens = 9, .causal = true};
        const float *x = random_floats(9 * d.hidden);
        assert_close(run_layer(make_layer(&d), d.hidden, step, x), reference_layer(&d, &step, x),
                     9 * d.hidden, 1e-5);
    }
}

/* Copies one group's share of W_Q, W_K or W_V to the fused matrix's outputs from `to` on. */
static void fuse(wh_weight from, int first, int count, int hidden, float *fused, float *bias,
                 int to) {
    memcpy(fused + to * hidden, (const float *)from.data + first * hidden,
           count * hidden * sizeof *fused);
    memcpy(bias + to, (const float *)from.bias + first, count * sizeof *bias);
}

static void a_matrix_fused_by_group_gives_the_bits_of_three_matrices(void **state) {
    (void)state;
    enum { HIDDEN = 20, GROUPS = 3, STRIDE = 2 * 40 + 40 + 7 };
    seed_random(0);
    wh_layer_desc apart = with_weights(
        (wh_layer_desc){HIDDEN, 2 * GROUPS, GROUPS, .head_dim = 40, .value_dim = 7}, WH_F32);
    wh_layer_desc together = apart;
    together.group_stride = STRIDE;
    float *fused = random_floats(GROUPS * STRIDE * HIDDEN), *bias = random_floats(GROUPS * STRIDE);
    wh_weight *from[] = {&apart.q, &apart.k, &apart.v};
    wh_weight *to[] = {&together.q, &together.k, &together.v};
    const int counts[] = {2 * 40, 40, 7};
    for (int i = 0, at = 0; i < 3; at += counts[i++]) {
        *from[i] = (wh_weight){random_floats(GROUPS * counts[i] * HIDDEN),
                               .bias = random_floats(GROUPS * counts[i])};
        *to[i] = (wh_weight){fused + at * HIDDEN, .bias = bias + at};
        for (int g = 0; g < GROUPS; g++)
            fuse(*from[i], g * counts[i], counts[i], HIDDEN, fused, bias, g * STRIDE + at);
    }
    wh_step_desc step = {.tokens = 5, .causal = true};
    const float *x = random_floats(5 * HIDDEN);
    assert_same_bits(run_layer(make_layer(&together), HIDDEN, step, x),
                     run_layer(make_layer(&apart), HIDDEN, step, x), 5 * HIDDEN);
}

static void an_additive_mask_and_positions_follow_the_equations(void **state) {
    enum { TOKENS = 20 };
    for (int seed = 0; seed < 8; seed++, clean_up_layers(state)) {
        seed_random(seed);
        wh_layer_desc d = random_layer(WH_F32, seed % 2);
        int32_t positions[TOKENS];
        for (int t = 0; t < TOKENS; t++) positions[t] = random_int(-9, 50);
        wh_step_desc step = {
            .tokens = TOKENS, .mask.data = random_floats(TOKENS * TOKENS), .positions = positions};
        const float *x = random_floats(TOKENS * d.hidden);
        assert_close(run_layer(make_layer(&d), d.hidden, step, x), reference_layer(&d, &step, x),
                     TOKENS * d.hidden, 1e-5);
    }
}

static void each_node_of_a_speculative_tree_gives_what_its_path_would(void **state) {
    enum { PROMPT = 61, NODES = 6 };
    static const int parents[NODES] = {-1, 0, 0, 1, 2, 4};
    bool sees[NODES][NODES] = {0};
    int32_t positions[NODES];
    for (int n = 0; n < NODES; n++) {
        positions[n] = n ? positions[parents[n]] + 1 : PROMPT;
        for (int above = n; above >= 0; above = parents[above]) sees[n][above] = true;
    }
    for (int seed = 0; seed < 4; seed++, clean_up_layers(state)) {
        seed_random(seed);
        wh_layer_desc d = random_layer(WH_F32, seed % 2);
        wh_layer *layer = make_layer(&d);
        wh_step_desc step = {.tokens = PROMPT, .causal = true};
        step.sequences = make_sequences(cache_for(layer, WH_F32), 1);
        float *x = random_floats((PROMPT + NODES) * d.hidden);
        const float *nodes = random_floats(NODES * d.hidden);
        run_layer(layer, d.hidden, step, x);
        step.tokens = NODES;
        step.mask = (wh_mask){.data = sees, .type = WH_BOOL, .width = NODES};
        step.positions = positions;
        const float *y = run_layer(layer, d.hidden, step, nodes);
        for (int n = 0; n < NODES; n++) {
            for (int above = n; above >= 0; above = parents[above])
                memcpy(x + positions[above] * d.hidden, nodes + above * d.hidden,
                       d.hidden * sizeof *x);
            wh_step_desc path = {.tokens = positions[n] + 1, .causal = true};
            assert_close(y + n * d.hidden, reference_layer(&d, &path, x) + positions[n] * d.hidden,
                         d.hidden, 1e-5);
        }
    }
}

static void bits_do_not_depend_on_chunks_threads_or_batch(void **state) {
    for (int seed = 0; seed < 12; seed++, clean_up_layers(state)) {
        wh_layer_desc d = layer_of_seed(seed);
        wh_layer *layer = make_layer(&d);
        int tokens = seed < 6 ? 530 : 150, floats = tokens * d.hidden;
        wh_type cache_type = seed < 6 ? d.q.type : WH_F32;
        wh_sequence **sequences = make_sequences(cache_for(layer, cache_type), 5);
        const float *all = random_floats((tokens + 8) * d.hidden), *x = all + 7 * d.hidden;
        wh_step_desc step = {
            .tokens = tokens, .sequences = sequences, .causal = true, .threads = 1};
        const float *whole = run_layer(layer, d.hidden, step, x);

        step.sequences = sequences + 1;
        assert_same_bits(run_in_chunks(layer, d.hidden, step, x), whole, floats);

        step = (wh_step_desc){.batch = 3,
                              .token_counts = (int32_t[]){7, tokens, 1},
                              .sequences = cache_type == WH_F32 ? NULL : sequences + 2,
                              .causal = true,
                              .threads = 2};
        assert_same_bits(run_layer(layer, d.hidden, step, all) + 7 * d.hidden, whole, floats);
    }
}

/* The window slides past page 0 in the very step that the forks take. */
static void forks_decode_as_their_parent_would_in_full_and_windowed_layers(void **state) {
    (void)state;
    enum { HIDDEN = 32, PROMPT = 640, WINDOW = 100 };
    seed_random(0);
    wh_layer_desc d = with_weights((wh_layer_desc){.hidden = HIDDEN, .heads = 2}, WH_F32);
    wh_layer *full = make_layer(&d);
    d.window = WINDOW;
    const wh_layer *layers[] = {make_layer(&d), full};
    wh_sequence **sequences =
        make_sequences(make_cache((wh_cache_desc){.layers = 2,
                                                  .shape = wh_layer_kv_shape(full),
                                                  .windows = (int32_t[]){WINDOW, 0},
                                                  .max_tokens = 1024}),
                       2);
    float *x = random_floats((PROMPT + 2) * HIDDEN), *y = random_floats(PROMPT * HIDDEN);
    memcpy(x + (PROMPT + 1) * HIDDEN, x + PROMPT * HIDDEN, HIDDEN * sizeof *x);
    wh_step *steps[] = {make_step(), make_step()};
    wh_step_desc desc = {.tokens = PROMPT, .sequences = sequences, .causal = true};
    for (int i = 0; i < 2; i++) {
        assert_ok(wh_step_prepare(steps[i], layers[i], &desc));
        assert_ok(wh_layer_forward(layers[i], steps[i], i, x, y));
    }
    assert_ok(wh_sequence_fork(sequences[0], &sequences[1]));
    desc = (wh_step_desc){.batch = 2, .tokens = 1, .sequences = sequences, .causal = true};
    for (desc.cache_layer = 0; desc.cache_layer < 2; desc.cache_layer++)
        assert_ok(wh_step_prepare(steps[desc.cache_layer], layers[desc.cache_layer], &desc));
    for (int i = 0; i < 2; i++) {
        assert_ok(wh_layer_forward(layers[i], steps[i], i, x + PROMPT * HIDDEN, y));
        wh_step_desc alone = {.tokens = PROMPT + 1, .causal = true};
        const float *want = run_layer(layers[i], HIDDEN, alone, x) + PROMPT * HIDDEN;
        assert_same_bits(y, want, HIDDEN);
        assert_same_bits(y + HIDDEN, want, HIDDEN);
    }
}

static void one_step_serves_like_layers_in_place(void **state) {
    for (int seed = 0; seed < 2; seed++, clean_up_layers(state)) {
        wh_layer_desc first = layer_of_seed(seed), second = with_weights(first, WH_F16);
        const wh_layer *layers[] = {make_layer(&first), make_layer(&second)};
        wh_cache *cache = make_cache(
            (wh_cache_desc){.layers = 2, .shape = wh_layer_kv_shape(layers[0]), .max_tokens = 64});
        wh_step_desc desc = {.tokens = 9, .causal = true};
        float *x = random_floats(9 * first.hidden);
        const float *want =
            run_layer(layers[1], first.hidden, desc, run_layer(layers[0], first.hidden, desc, x));
        desc.sequences = make_sequences(cache, 1);
        wh_step *step = make_step();
        assert_ok(wh_step_prepare(step, layers[0], &desc));
        for (int i = 0; i < 2; i++) assert_ok(wh_layer_forward(layers[i], step, i, x, x));
        assert_same_bits(x, want, 9 * first.hidden);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        LAYER_TEST(ragged_batches_without_a_cache_follow_the_equations),
        LAYER_TEST(every_weight_type_and_cache_type_follows_the_equations),
        LAYER_TEST(an_int8_cache_is_close_and_gives_the_same_bits_in_any_chunks),
        LAYER_TEST(default_sizes_are_those_of_mha_with_rope_on_the_whole_head),
        LAYER_TEST(deepseeks_sizes_cache_576_values_a_token),
        LAYER_TEST(windows_softcaps_sinks_and_slopes_follow_the_equations),
        LAYER_TEST(head_norms_and_ropes_gain_follow_the_equations),
        LAYER_TEST(a_matrix_fused_by_group_gives_the_bits_of_three_matrices),
        LAYER_TEST(an_additive_mask_and_positions_follow_the_equations),
        LAYER_TEST(each_node_of_a_speculative_tree_gives_what_its_path_would),
        LAYER_TEST(bits_do_not_depend_on_chunks_threads_or_batch),
        LAYER_TEST(forks_decode_as_their_parent_would_in_full_and_windowed_layers),
        LAYER_TEST(one_step_serves_like_layers_in_place),
    };
    return RUN_TESTS(tests);
}
