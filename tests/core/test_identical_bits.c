/* A query's output has the same bits however the work around it is arranged. */
#include "support.h"

/* Decode and prefill in one batch, over up to eleven segments of 512 keys. */
static problem mixed_batch(wh_type type) {
    static const int32_t queries[] = {1, 37, 0, 1, 3, 1}, keys[] = {5300, 1550, 9, 1, 2049, 512};
    seed_random(type);
    return make_problem((wh_attention_desc){.batch = COUNT(keys),
                                            .heads = 10,
                                            .kv_heads = 2,
                                            .head_dim = 27,
                                            .value_dim = 19,
                                            .query_counts = queries,
                                            .key_counts = keys,
                                            .causal = true,
                                            .threads = 1},
                        type);
}

static void the_batch_changes_no_bit(void **state) {
    problem p = mixed_batch(TYPE);
    p.desc.threads = 4;
    const float *together = attend_tensors(&p);
    for (int b = 0; b < p.desc.batch; b++) {
        problem alone = part_of(&p, b, 0, p.desc.query_counts[b]);
        assert_same_bits(attend_tensors(&alone), together, alone.outputs);
        together += alone.outputs;
    }
}

static void the_thread_count_changes_no_bit(void **state) {
    problem p = mixed_batch(TYPE), decode = part_of(&p, 0, 0, 1);
    const float *serial = attend_tensors(&p);
    for (int threads = 2; threads <= 64; threads += threads < 8 ? 1 : 7) {
        p.desc.threads = decode.desc.threads = threads;
        assert_same_bits(attend_tensors(&p), serial, p.outputs);
        assert_same_bits(attend_tensors(&decode), serial, decode.outputs);
    }
}

static void the_prefill_chunking_changes_no_bit(void **state) {
    enum { TOKENS = 1600 };
    static const int chunks[] = {1, 1, 2, 3, 7, 31, 64, 65, 200};
    seed_random(1);
    problem p = make_problem((wh_attention_desc){.heads = 3,
                                                 .kv_heads = 1,
                                                 .head_dim = 18,
                                                 .queries = TOKENS,
                                                 .keys = TOKENS,
                                                 .causal = true},
                             TYPE);
    const float *whole = attend_tensors(&p);
    wh_cache *cache;
    wh_sequence *sequence;
    wh_kv_shape shape = {.kv_heads = 1, .head_dim = 18, .type = TYPE};
    assert_ok(wh_cache_create(&(wh_cache_desc){.shape = shape, .max_tokens = TOKENS}, &cache));
    assert_ok(wh_sequence_create(cache, &sequence));
    for (int first = 0, count; first < TOKENS; first += count) {
        count = (int)fmin(RANDOM_OF(chunks), TOKENS - first);
        problem chunk = part_of(&p, 0, first, count);
        wh_new_tokens tokens = {
            .tokens = count, .k = tensor_from(p.k, first * 18), .v = tensor_from(p.v, first * 18)};
        assert_ok(wh_cache_append(&sequence, 0, &tokens));
        assert_same_bits(attend(&chunk, &(wh_kv){.sequences = &sequence}), whole, chunk.outputs);
        assert_same_bits(attend_tensors(&chunk), whole, chunk.outputs);
        whole += chunk.outputs;
    }
    wh_cache_destroy(cache);
}

static void the_order_and_spacing_of_pages_change_no_bit(void **state) {
    problem p = mixed_batch(TYPE);
    const float *want = attend_everywhere(&p);
    wh_pages pages = poisoned_pages(&p);
    int32_t *ids = random_order(pages.page_count);
    wh_page_table *tables = allocate(p.desc.batch, sizeof *tables);
    for (int b = 0; b < p.desc.batch; ids += tables[b++].count)
        tables[b] = (wh_page_table){ids, pages.tables[b].count};
    pages.tables = tables;
    assert_ok(wh_page_bytes(&pages.shape, &pages.page_stride));
    pages.page_stride += 3;
    pages.data = allocate_fenced(pages.page_count * pages.page_stride - 3, FENCE_AFTER);
    wh_new_tokens tokens = {
        .batch = p.desc.batch, .token_counts = p.desc.key_counts, .k = p.k, .v = p.v};
    assert_ok(wh_pages_write(&pages, allocate(p.desc.batch, sizeof(int32_t)), &tokens));
    assert_same_bits(attend(&p, &(wh_kv){.pages = &pages}), want, p.outputs);
}

static void the_other_heads_of_a_group_change_no_bit(void **state) {
    seed_random(2);
    problem p = make_problem(
        (wh_attention_desc){.heads = 100, .kv_heads = 1, .head_dim = 70, .queries = 1, .keys = 600},
        TYPE);
    const float *all = attend_tensors(&p);
    for (int heads = 1; heads < 100; heads += heads < 14 ? 1 : 17) {
        p.desc.heads = heads;
        assert_same_bits(attend_tensors(&p), all, heads * 70);
    }
}

/* One thread takes neighbouring KV heads in one job. Many threads take them one at a time. */
static void the_other_kv_heads_change_no_bit(void **state) {
    static const problem_sizes sizes = {
        .queries = {1, 3}, .most_keys = 1100, .most_kv_heads = 12, .groups = {1, 2, 3}};
    static const wh_type page_types[] = {WH_TYPE_DEFAULT, WH_INT8, WH_INT4};
    for (int seed = 0; seed < 18; seed++, free_all()) {
        problem p = random_problem(seed, TYPE, &sizes);
        p.page_key_type = p.page_value_type = page_types[seed % 3];
        wh_pages pages = poisoned_pages(&p);
        wh_kv kv = {.pages = &pages};
        const float *together = seed % 3 ? attend(&p, &kv) : attend_everywhere(&p);
        p.desc.threads = 24;
        assert_source_gives(&p, &kv, together);
    }
}

static void a_16_bit_output_is_the_f32_output_rounded(void **state) {
    problem p = mixed_batch(TYPE);
    const float *wide = attend_tensors(&p);
    for (int t = 1; t < COUNT(float_types); t++) {
        wh_tensor out = filled_tensor(float_types[t], p.outputs, NAN);
        assert_ok(wh_attention(&p.desc, &p.q, &(wh_kv){.k = p.k, .v = p.v}, &out, NULL));
        for (int i = 0; i < p.outputs; i++)
            assert_true(element(out.data, out.type, i) == round_to(out.type, wide[i]));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_EACH_TYPE(the_batch_changes_no_bit),
        IN_EACH_TYPE(the_thread_count_changes_no_bit),
        IN_EACH_TYPE(the_prefill_chunking_changes_no_bit),
        IN_EACH_TYPE(the_order_and_spacing_of_pages_change_no_bit),
        IN_EACH_TYPE(the_other_heads_of_a_group_change_no_bit),
        IN_EACH_TYPE(the_other_kv_heads_change_no_bit),
        IN_EACH_TYPE(a_16_bit_output_is_the_f32_output_rounded),
    };
    return RUN_TESTS(tests);
}
