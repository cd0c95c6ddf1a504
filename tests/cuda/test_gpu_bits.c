/* On a GPU too, a query's output has the same bits however the work around it is arranged. */
#include "gpu_support.h"

static problem mixed_batch(wh_type type) {
    static const int32_t queries[] = {1, 37, 0, 1, 3, 1}, keys[] = {5300, 1100, 9, 1, 2049, 512};
    return gpu_problem((wh_attention_desc){.batch = COUNT(keys),
                                           .heads = 3,
                                           .kv_heads = 1,
                                           .head_dim = 27,
                                           .value_dim = 19,
                                           .query_counts = queries,
                                           .key_counts = keys,
                                           .causal = true},
                       type);
}

static void the_batch_and_the_size_of_the_gpu_change_no_bit(void **state) {
    static const int sizes[] = {1, 3, 20, 132};
    problem p = mixed_batch(TYPE);
    const float *want = attend_tensors(&p);
    for (int i = 0; i < COUNT(sizes); i++) {
        use_gpu(sizes[i], model_gpu.shared_bytes);
        p.desc.device = gpu;
        assert_same_bits(attend_tensors(&p), want, p.outputs);
    }
    for (int b = 0; b < p.desc.batch; b++) {
        problem alone = part_of(&p, b, 0, p.desc.query_counts[b]);
        assert_same_bits(attend_tensors(&alone), want, alone.outputs);
        want += alone.outputs;
    }
}

/* Whole, in segments, and in steps. Later keys score higher, so that states are rescaled. */
static void where_the_keys_are_cut_changes_no_bit(void **state) {
    enum { DIM = 8 };
    static const int sizes[] = {1, 3, 132};
    bool is_hopper = model_gpu.shared_bytes == H100;
    int step = is_hopper ? 128 : 64, keys = 3 * WH_SEGMENT_STEPS * step - 5;
    problem p = gpu_problem(
        (wh_attention_desc){
            .heads = 17, .kv_heads = 1, .head_dim = DIM, .queries = 1, .keys = keys},
        TYPE);
    for (int key = 0; key < keys; key += 300) set_elements(p.k, key * DIM, DIM, key / 300.0);
    const float *want = NULL;
    for (int i = 0; i < COUNT(sizes); i++) {
        use_gpu(sizes[i], model_gpu.shared_bytes);
        p.desc.device = gpu;
        assert_int_equal(work_of(&p.desc).states, ((int[]){0, 3, 3 * WH_SEGMENT_STEPS}[i]) * 17);
        const float *out = attend_tensors(&p);
        if (want) assert_same_bits(out, want, p.outputs);
        want = out;
    }
    assert_accurate(&p);
}

static const float *attend_cached(const problem *p, wh_sequence **sequences) {
    return attend(p, &(wh_kv){.sequences = sequences});
}

static void chunking_changes_no_bit_in_a_cache_with_a_window(void **state) {
    enum { TOKENS = 700 };
    static const int chunks[] = {1, 2, 7, 31, 64, 65, 200};
    for (int quantized = 0; quantized < 2; quantized++) {
        problem p = gpu_problem((wh_attention_desc){.heads = 1,
                                                    .head_dim = 18,
                                                    .queries = TOKENS,
                                                    .keys = TOKENS,
                                                    .causal = true,
                                                    .window = 150},
                                TYPE);
        wh_cache *cache = gpu_cache(&p, quantized ? WH_INT8 : TYPE);
        wh_sequence *at_once, *chunked;
        assert_ok(wh_sequence_create(cache, &at_once));
        assert_ok(wh_sequence_create(cache, &chunked));
        append_keys(&p, at_once, 0, TOKENS);
        const float *whole = attend_cached(&p, &at_once);
        if (!quantized) assert_same_bits(whole, attend_tensors(&p), p.outputs);
        for (int first = 0, count; first < TOKENS; first += count) {
            count = (int)fmin(RANDOM_OF(chunks), TOKENS - first);
            problem chunk = part_of(&p, 0, first, count);
            append_keys(&p, chunked, first, count);
            assert_same_bits(attend_cached(&chunk, &chunked), whole, chunk.outputs);
            whole += chunk.outputs;
        }
        assert_true(wh_sequence_min_length(chunked) > 0);
        wh_cache_destroy(cache);
    }
}

/* Each sequence is a fork of the one before it, cut in the middle of a page. */
static void forks_that_share_pages_change_no_bit(void **state) {
    static const int32_t keys[] = {4300, 4250, 2100, 2048}, shared[] = {0, 4100 + 9, 2060, 2048};
    problem p = gpu_problem((wh_attention_desc){.batch = 4,
                                                .heads = 6,
                                                .kv_heads = 2,
                                                .head_dim = 16,
                                                .queries = 1,
                                                .key_counts = keys},
                            TYPE);
    wh_cache *cache = gpu_cache(&p, TYPE);
    wh_sequence *sequences[4];
    assert_ok(wh_sequence_create(cache, &sequences[0]));
    for (int b = 0; b < 4; b++) {
        int64_t first = first_key_of(&p, b);
        for (int side = 0; b && side < 2; side++) {
            wh_tensor t = side ? p.v : p.k;
            memcpy(tensor_from(t, first * 32).data, tensor_from(t, (first - keys[b - 1]) * 32).data,
                   shared[b] * 64);
        }
        if (b) assert_ok(wh_sequence_fork(sequences[b - 1], &sequences[b]));
        assert_ok(wh_sequence_truncate(sequences[b], shared[b]));
        append_keys(&p, sequences[b], first + shared[b], keys[b] - shared[b]);
    }
    assert_same_bits(attend_cached(&p, sequences), attend_tensors(&p), p.outputs);
    wh_cache_destroy(cache);
}

/* Aligned columns are written in pairs, and 600 keys go through the merge. */
static void a_16_bit_output_is_the_f32_output_rounded(void **state) {
    for (int trial = 0; trial < 8; trial++) {
        problem p = gpu_problem((wh_attention_desc){.heads = 4,
                                                    .kv_heads = 2,
                                                    .head_dim = trial & 1 ? 21 : 22,
                                                    .queries = 2,
                                                    .keys = trial & 2 ? 600 : 60},
                                TYPE);
        const float *wide = attend_tensors(&p);
        int skipped = trial / 4;
        for (int t = 1; t < COUNT(float_types); t++) {
            wh_tensor out =
                tensor_from(filled_tensor(float_types[t], skipped + p.outputs, NAN), skipped);
            assert_ok(wh_attention(&p.desc, &p.q, &(wh_kv){.k = p.k, .v = p.v}, &out, NULL));
            for (int i = 0; i < p.outputs; i++)
                assert_true(element(out.data, out.type, i) == round_to(out.type, wide[i]));
        }
    }
}

/* Its lists take several uploads. */
static void a_large_batch_gives_each_sequence_its_own_value(void **state) {
    enum { BATCH = 400 };
    problem p = gpu_problem(
        (wh_attention_desc){.batch = BATCH, .heads = 1, .head_dim = 8, .queries = 1, .keys = 1},
        TYPE);
    const float *out = attend_tensors(&p);
    assert_true(model_gpu.launches > 2);
    for (int i = 0; i < BATCH * 8; i++)
        assert_true(round_to(TYPE, out[i]) == element(p.v.data, TYPE, i));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EACH_GPU(the_batch_and_the_size_of_the_gpu_change_no_bit),
        ON_EACH_GPU(where_the_keys_are_cut_changes_no_bit),
        ON_GPU(chunking_changes_no_bit_in_a_cache_with_a_window),
        ON_EACH_GPU(forks_that_share_pages_change_no_bit),
        ON_GPU(a_16_bit_output_is_the_f32_output_rounded),
        ON_GPU(a_large_batch_gives_each_sequence_its_own_value),
    };
    return RUN_TESTS(tests);
}
