/* What a plan allocates, and calls that are large in keys or in addresses. */
#include <stdatomic.h>

#include "support.h"

static atomic_int allocations;
static bool memory_is_out;

/* The library is linked into this program, so its calls arrive here. Being hidden, these leave
 * other libraries alone, the sanitizers among them. */
#define HIDDEN __attribute__((visibility("hidden")))

HIDDEN void *aligned_alloc(size_t alignment, size_t size) {
    void *data;
    allocations++;
    return memory_is_out || posix_memalign(&data, alignment, size) ? NULL : data;
}

HIDDEN void *malloc(size_t size) { return aligned_alloc(16, size); }

HIDDEN void *calloc(size_t count, size_t size) {
    void *data = aligned_alloc(16, count * size);
    return data ? memset(data, 0, count * size) : NULL;
}

static problem chunk_of_a_prompt(int queries, int keys, wh_type type) {
    return make_problem((wh_attention_desc){.heads = 8,
                                            .kv_heads = 2,
                                            .head_dim = 32,
                                            .queries = queries,
                                            .keys = keys,
                                            .causal = true,
                                            .threads = 4},
                        type);
}

static void a_prepared_plan_allocates_nothing(void **state) {
    for (int queries = 1; queries <= 50; queries += 49) {
        problem p = chunk_of_a_prompt(queries, 2000, TYPE);
        wh_pages pages = poisoned_pages(&p);
        wh_row_pages rows = poisoned_row_pages(&p, 16, HND);
        wh_tensor out = filled_tensor(TYPE, p.outputs, NAN);
        const float *zeros = allocate(2000, sizeof *zeros);
        wh_extras extras = {.mask = {.data = zeros, .query_stride = WH_BROADCAST},
                            .alibi_slopes = zeros,
                            .sinks = zeros,
                            .lse = allocate(queries * 8, sizeof(float))};
        wh_plan *plan;
        assert_ok(wh_plan_create(&plan));
        allocations = 0;
        assert_ok(wh_plan_prepare(plan, &p.desc, NULL));
        assert_true(allocations > 0);
        allocations = 0;
        assert_ok(wh_plan_run(plan, &p.q, &(wh_kv){.k = p.k, .v = p.v}, &out, NULL));
        assert_ok(wh_plan_prepare(plan, &p.desc, NULL));
        assert_ok(wh_plan_run(plan, &p.q, &(wh_kv){.pages = &pages}, &out, &extras));
        assert_ok(wh_plan_run(plan, &p.q, &(wh_kv){.row_pages = &rows}, &out, &extras));
        assert_int_equal(allocations, 0);
        wh_plan_destroy(plan);
    }
}

static void a_plan_can_be_prepared_again_after_a_lack_of_memory(void **state) {
    (void)state;
    problem p = chunk_of_a_prompt(1, 100, WH_F32), larger = chunk_of_a_prompt(100, 100, WH_F32);
    wh_tensor out = filled_tensor(WH_F32, p.outputs, NAN);
    wh_plan *plan;
    assert_ok(wh_plan_create(&plan));
    assert_ok(wh_plan_prepare(plan, &p.desc, NULL));
    memory_is_out = true;
    wh_status status = wh_plan_prepare(plan, &larger.desc, NULL);
    memory_is_out = false;
    assert_fails(status, WH_NO_MEMORY, "out of memory");
    assert_fails(wh_plan_run(plan, &p.q, &(wh_kv){.k = p.k, .v = p.v}, &out, NULL), WH_INVALID,
                 "has not been prepared");
    assert_ok(wh_plan_prepare(plan, &p.desc, NULL));
    assert_ok(wh_plan_run(plan, &p.q, &(wh_kv){.k = p.k, .v = p.v}, &out, NULL));
    assert_same_bits(out.data, attend_tensors(&p), p.outputs);
    wh_plan_destroy(plan);
    free_all();
}

static void a_plan_keeps_no_pointer_into_its_description(void **state) {
    problem p = chunk_of_a_prompt(3, 100, TYPE);
    int32_t numbers[] = {3, 100, 50};
    p.desc.query_counts = &numbers[0];
    p.desc.key_counts = &numbers[1];
    p.desc.query_offsets = &numbers[2];
    const float *want = attend_tensors(&p);
    wh_tensor out = filled_tensor(WH_F32, p.outputs, NAN);
    wh_plan *plan;
    assert_ok(wh_plan_create(&plan));
    assert_ok(wh_plan_prepare(plan, &p.desc, NULL));
    memset(numbers, 0, sizeof numbers);
    p.desc = (wh_attention_desc){0};
    assert_ok(wh_plan_run(plan, &p.q, &(wh_kv){.k = p.k, .v = p.v}, &out, NULL));
    assert_same_bits(out.data, want, p.outputs);
    wh_plan_destroy(plan);
}

static size_t plan_bytes(int queries, int keys, int threads) {
    wh_attention_desc desc = {.heads = 32,
                              .kv_heads = 8,
                              .head_dim = 128,
                              .queries = queries,
                              .keys = keys,
                              .causal = true,
                              .threads = threads};
    wh_plan *plan;
    assert_ok(wh_plan_create(&plan));
    assert_ok(wh_plan_prepare(plan, &desc, NULL));
    size_t bytes = wh_plan_bytes(plan);
    wh_plan_destroy(plan);
    return bytes;
}

static void scratch_grows_as_the_queries_plus_the_log_of_the_keys(void **state) {
    (void)state;
    for (int threads = 1; threads <= 64; threads *= 4)
        for (int queries = 1; queries <= 1 << 16; queries *= 4)
            for (int64_t keys = queries; keys <= WH_MAX_TOKENS; keys *= 8)
                assert_in_range(plan_bytes(queries, (int)keys, threads), 1,
                                threads * (ilogb((double)keys) + 1) * (512 << 10) + queries * 64);
}

/* Repeating all the keys leaves attention as it was, so four pages can stand for a million keys. */
static void a_million_keys_need_little_scratch(void **state) {
    enum { KEYS = 1 << 20, PAGES = KEYS / WH_PAGE_TOKENS };
    problem p = make_problem(
        (wh_attention_desc){
            .heads = 2, .kv_heads = 1, .head_dim = 16, .queries = 1, .keys = 256, .threads = 3},
        TYPE);
    wh_tensor want = {.data = attend_tensors(&p)}, out = filled_tensor(WH_F32, p.outputs, NAN);
    wh_pages pages = poisoned_pages(&p);
    int32_t *ids = allocate(PAGES, sizeof *ids);
    for (int i = 0; i < PAGES; i++) ids[i] = pages.tables->pages[i % 4];
    pages.tables = &(wh_page_table){ids, PAGES};
    p.desc.key_counts = &(int32_t){KEYS};
    wh_plan *plan;
    assert_ok(wh_plan_create(&plan));
    assert_ok(wh_plan_prepare(plan, &p.desc, NULL));
    assert_in_range(wh_plan_bytes(plan), 1, 256 << 10);
    assert_ok(wh_plan_run(plan, &p.q, &(wh_kv){.pages = &pages}, &out, NULL));
    assert_true(relative_error(doubles_of(out, 32), doubles_of(want, 32), 32) < 1e-5);
    wh_plan_destroy(plan);
}

static void pages_may_lie_past_32_bit_offsets(void **state) {
    (void)state;
    /* 2^17 elements a page: these lie around 2^31 bytes, 2^31 elements and 2^32 elements. */
    static const int32_t ids[] = {8191, 8192, 0, 16383, 16384, 32768};
    problem p = make_problem(
        (wh_attention_desc){.heads = 8, .head_dim = 128, .queries = 1, .keys = 6 * 64}, WH_BF16);
    wh_pages pages = {.data = allocate_fenced((size_t)32769 << 18, FENCE_AFTER),
                      .shape = {.kv_heads = 8, .head_dim = 128, .type = WH_BF16},
                      .page_count = 32769,
                      .page_stride = 1 << 18,
                      .tables = &(wh_page_table){ids, COUNT(ids)}};
    wh_new_tokens tokens = {.tokens = 6 * 64, .k = p.k, .v = p.v};
    assert_ok(wh_pages_write(&pages, &(int32_t){0}, &tokens));
    assert_same_bits(attend(&p, &(wh_kv){.pages = &pages}), attend_tensors(&p), p.outputs);
    free_all();
}

static void row_pages_may_lie_past_32_bit_offsets(void **state) {
    (void)state;
    enum { PAGE = 2 * 16 * 8 * 128, PAGES = 131073 }; /* a page holds its keys, then its values */
    static const int32_t ids[] = {32767, 32768, 0, 65535, 65536, 131072};
    problem p = make_problem(
        (wh_attention_desc){.heads = 8, .head_dim = 128, .queries = 1, .keys = 6 * 16}, WH_F16);
    wh_tensor k = {allocate_fenced((size_t)PAGES * PAGE * 2, FENCE_AFTER), WH_F16, PAGE, 0, 0};
    wh_row_pages pages = {k, tensor_from(k, PAGE / 2), 16, PAGES, &(wh_page_table){ids, 6}};
    for (int i = 0; i < COUNT(ids); i++) {
        int64_t to = (int64_t)ids[i] * PAGE, from = i * PAGE / 2;
        memcpy(tensor_from(pages.k, to).data, tensor_from(p.k, from).data, PAGE);
        memcpy(tensor_from(pages.v, to).data, tensor_from(p.v, from).data, PAGE);
    }
    assert_source_gives(&p, &(wh_kv){.row_pages = &pages}, attend_tensors(&p));
    free_all();
}

/* The keys before the last 1,024 are only address space. */
static void a_window_works_at_the_longest_length(void **state) {
    problem p = make_problem((wh_attention_desc){.heads = 2,
                                                 .kv_heads = 1,
                                                 .head_dim = 1,
                                                 .queries = 5,
                                                 .keys = 1024,
                                                 .causal = true,
                                                 .window = 700},
                             TYPE);
    p.extras.alibi_slopes = (float[]){0.5f, 0.01f};
    const float *want = attend_tensors(&p);
    wh_tensor *inputs[] = {&p.k, &p.v};
    for (int i = 0; i < 2; i++) {
        size_t bytes = (size_t)WH_MAX_TOKENS * bytes_of(TYPE), used = 1024 * bytes_of(TYPE);
        char *data = allocate_fenced(bytes, FENCE_AFTER);
        memcpy(data + bytes - used, inputs[i]->data, used);
        inputs[i]->data = data;
    }
    p.desc.key_counts = &(int32_t){WH_MAX_TOKENS};
    assert_same_bits(attend_tensors(&p), want, p.outputs);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_EACH_TYPE(a_prepared_plan_allocates_nothing),
        cmocka_unit_test(a_plan_can_be_prepared_again_after_a_lack_of_memory),
        IN_EACH_TYPE(a_plan_keeps_no_pointer_into_its_description),
        cmocka_unit_test(scratch_grows_as_the_queries_plus_the_log_of_the_keys),
        IN_EACH_TYPE(a_million_keys_need_little_scratch),
        cmocka_unit_test(pages_may_lie_past_32_bit_offsets),
        cmocka_unit_test(row_pages_may_lie_past_32_bit_offsets),
        IN_EACH_TYPE(a_window_works_at_the_longest_length),
    };
    seed_random(0);
    return RUN_TESTS(tests);
}
