/* A bad argument gives a message that names it, and leaves the output as it was. */
#include "base/error.h"
#include "support.h"
#include "writehead/rope.h"

enum { OUTPUTS = 2 * 3 * 4 * 8 };

/* The arguments of the call under test. */
static wh_attention_desc desc;
static wh_tensor q, out;
static wh_kv kv;
static wh_extras extras;
static wh_pages pages;
static wh_row_pages rows;
static wh_page_table tables[2];
static int32_t ids[2][2];
static float output[OUTPUTS];

static void start_with_tensors(void) {
    free_all();
    desc = (wh_attention_desc){
        .batch = 2, .heads = 4, .kv_heads = 2, .head_dim = 8, .queries = 3, .keys = 70};
    problem p = make_problem(desc, WH_F32);
    q = p.q;
    kv = (wh_kv){.k = p.k, .v = p.v};
    out = (wh_tensor){.data = output};
    extras = (wh_extras){0};
    rows = poisoned_row_pages(&p, 16, NHD);
    pages = poisoned_pages(&p);
    for (int b = 0; b < 2; b++)
        tables[b] = (wh_page_table){memcpy(ids[b], pages.tables[b].pages, sizeof ids[b]), 2};
    pages.tables = tables;
    assert_ok(wh_attention(&desc, &q, &kv, &out, NULL));
    memset(output, 0, sizeof output);
}

static void start_with_pages(void) {
    start_with_tensors();
    kv = (wh_kv){.pages = &pages};
}

static void start_with_rows(void) {
    start_with_tensors();
    kv = (wh_kv){.row_pages = &rows};
}

static void start_with_mask(void) {
    start_with_tensors();
    extras = (wh_extras){.mask.data = allocate(3 * 70, sizeof(float)), .lse = output};
}

/* A good call is refused after this change to its arguments. */
#define assert_refused(start, change, words)                                                       \
    do {                                                                                           \
        start_with_##start();                                                                      \
        (void)(change);                                                                            \
        assert_fails(wh_attention(&desc, &q, &kv, &out, &extras), WH_INVALID, words);              \
        assert_same_bits(output, (float[OUTPUTS]){0}, OUTPUTS);                                    \
    } while (0)

static void heads_that_do_not_divide_are_refused(void **state) {
    (void)state;
    assert_refused(tensors, desc.heads = 3, "3 heads cannot share 2 KV heads");
    assert_refused(tensors, desc.heads = 33, "33 heads cannot share 2 KV heads");
    assert_refused(tensors, desc.kv_heads = 8, "4 heads cannot share 8 KV heads");
    assert_refused(tensors, desc.kv_heads = -2, "4 heads cannot share -2 KV heads");
}

static void sizes_out_of_range_are_refused(void **state) {
    (void)state;
    assert_refused(tensors, desc.heads = 0, "heads is 0; it must be from 1 to 4096");
    assert_refused(tensors, desc.heads = WH_MAX_HEADS + 2, "heads is 4098");
    assert_refused(tensors, desc.head_dim = 0, "head_dim is 0; it must be from 1 to 1024");
    assert_refused(tensors, desc.head_dim = WH_MAX_DIM + 1, "head_dim is 1025");
    assert_refused(tensors, desc.value_dim = -1, "value_dim is -1");
    assert_refused(tensors, desc.value_dim = WH_MAX_DIM + 1, "value_dim is 1025");
    assert_refused(tensors, desc.batch = -1, "batch is -1");
    assert_refused(tensors, desc.batch = WH_MAX_BATCH + 1, "batch is 1048577");
    assert_refused(tensors, desc.threads = -1, "threads is -1");
    assert_refused(tensors, desc.threads = WH_MAX_THREADS + 1, "threads is 1025");
    assert_refused(tensors, desc.queries = -1, "sequence 0 has -1 queries");
    assert_refused(tensors, desc.keys = WH_MAX_TOKENS + 1, "sequence 0 has 1073741825 keys");
    assert_refused(tensors, desc.queries = WH_MAX_TOKENS, "queries x heads is 8589934592");
    static const int32_t counts[] = {3, -5};
    assert_refused(tensors, desc.query_counts = counts, "sequence 1 has -5 queries");
    assert_refused(tensors, desc.key_counts = counts, "sequence 1 has -5 keys");
}

static void a_negative_or_endless_scale_is_refused(void **state) {
    (void)state;
    static const float bad[] = {-1, NAN, INFINITY};
    for (int i = 0; i < COUNT(bad); i++) assert_refused(tensors, desc.scale = bad[i], "scale");
}

static void bad_tensors_are_refused(void **state) {
    (void)state;
    assert_refused(tensors, q.data = NULL, "q has no data");
    assert_refused(tensors, kv.k.data = NULL, "k has no data");
    assert_refused(tensors, kv.v.data = NULL, "v has no data");
    assert_refused(tensors, out.data = NULL, "out has no data");
    assert_refused(tensors, q.type = WH_INT8, "q is int8; it must be f32, f16 or bf16");
    assert_refused(tensors, kv.k.type = WH_INT4, "k is int4");
    assert_refused(tensors, kv.v.type = 99, "v has type 99");
    assert_refused(tensors, out.type = WH_BOOL, "out is bool");
    assert_refused(tensors, q.head_stride = 24, "q has a head_stride, so it needs a token_stride");
    assert_refused(tensors, kv.k.token_stride = INT64_MAX, "k has a stride of 9223372036854775807");
    assert_refused(tensors, kv.v.batch_stride = INT64_MIN + 1, "the limit is 2^44");
    assert_refused(tensors, out.token_stride = WH_BROADCAST, "out cannot have a WH_BROADCAST");
    assert_refused(tensors, out.batch_stride = WH_BROADCAST, "out cannot have a WH_BROADCAST");
    assert_refused(tensors, kv.pages = &pages, "only one of");
}

static void a_message_holds_no_control_codes(void **state) {
    (void)state;
    wh_set_error("a merge '%s'", "\x1b[32m\r\x7f\tcaf\xc3\xa9\n");
    assert_string_equal(wh_last_error(), "a merge '?[32m??\tcaf\xc3\xa9\n'");
}

/* Threads check a long table in parts. */
static void a_bad_page_is_found_anywhere_in_a_long_table(void **state) {
    (void)state;
    enum { KEYS = 40000 };
    float row = 0, result;
    int32_t *table = allocate(KEYS, sizeof *table);
    wh_row_pages single = {{&row}, {&row}, 1, 1, &(wh_page_table){table, KEYS}};
    wh_attention_desc d = {.heads = 1, .head_dim = 1, .queries = 1, .keys = KEYS, .threads = 2};
    static const int places[] = {0, 16383, 16384, KEYS - 1};
    for (int i = 0; i < COUNT(places); table[places[i++]] = 0) {
        table[places[i]] = 7;
        assert_fails(wh_attention(&d, &(wh_tensor){&row}, &(wh_kv){.row_pages = &single},
                                  &(wh_tensor){&result}, NULL),
                     WH_INVALID, "has page 7");
    }
    free_all();
}

static void bad_pages_and_tables_are_refused(void **state) {
    (void)state;
    assert_refused(pages, ids[1][1] = -1, "sequence 1's table has page -1");
    assert_refused(pages, ids[1][0] = pages.page_count, "has page 4, but page_count is 4");
    assert_refused(pages, desc.keys = 129, "reaches 129 tokens, but its page table covers 128");
    assert_refused(pages, tables[1].count = 1, "sequence 1 reaches 70 tokens");
    assert_refused(pages, tables[1].count = -1, "sequence 1 reaches 70 tokens");
    assert_refused(pages, tables[1].pages = NULL, "its page table covers 0");
    assert_refused(pages, pages.tables = NULL, "tables is NULL");
    assert_refused(pages, pages.data = NULL, "data is NULL");
    assert_refused(pages, pages.page_stride = 64, "page_stride is 64");
    assert_refused(pages, pages.page_stride = SIZE_MAX, "page_stride");
    assert_refused(pages, pages.shape.type = WH_BOOL, "bool");
    assert_refused(pages, desc.kv_heads = 1, "the pages have kv_heads 2");
    assert_refused(pages, desc.value_dim = 4, "not the 2, 8 and 4 described");
}

static void a_write_past_the_page_table_changes_nothing(void **state) {
    (void)state;
    start_with_tensors();
    size_t bytes;
    assert_ok(wh_page_bytes(&pages.shape, &bytes));
    bytes *= pages.page_count;
    void *before = memcpy(allocate(bytes, 1), pages.data, bytes);
    wh_new_tokens tokens = {.batch = 2, .tokens = 1, .k = kv.k, .v = kv.v};
    assert_fails(wh_pages_write(&pages, (int32_t[]){5, 128}, &tokens), WH_INVALID, "covers 128");
    assert_fails(wh_pages_write(&pages, (int32_t[]){5, -1}, &tokens), WH_INVALID, "position is -1");
    ids[1][1] = 4;
    assert_fails(wh_pages_write(&pages, (int32_t[]){5, 64}, &tokens), WH_INVALID, "has page 4");
    assert_memory_equal(pages.data, before, bytes);
}

static void sequences_that_do_not_match_are_refused(void **state) {
    (void)state;
    start_with_tensors();
    wh_cache *cache;
    wh_sequence *held[2];
    assert_ok(wh_cache_create(&(wh_cache_desc){.shape = pages.shape, .max_tokens = 256}, &cache));
    for (int b = 0; b < 2; b++) assert_ok(wh_sequence_create(cache, &held[b]));
    wh_new_tokens tokens = {.batch = 2, .tokens = 69, .k = kv.k, .v = kv.v};
    assert_ok(wh_cache_append(held, 0, &tokens));
    wh_kv good = {.sequences = held};
    assert_refused(pages, kv = good, "holds 69 keys in layer 0, not the 70 described");
    assert_refused(pages, (kv = good, desc.keys = 68), "not the 68 described");
    assert_refused(pages, (kv = good, kv.layer = 1), "layer is 1");
    assert_refused(pages, kv.sequences = held, "only one of");
    assert_refused(pages, (kv = good, held[1] = NULL), "NULL");
    wh_cache_destroy(cache);
}

static void null_arguments_are_refused(void **state) {
    (void)state;
    start_with_tensors();
    assert_fails(wh_attention(NULL, &q, &kv, &out, NULL), WH_INVALID, "desc is NULL");
    assert_fails(wh_attention(&desc, NULL, &kv, &out, NULL), WH_INVALID, "q has no data");
    assert_fails(wh_attention(&desc, &q, NULL, &out, NULL), WH_INVALID, "kv is NULL");
    assert_fails(wh_attention(&desc, &q, &kv, NULL, NULL), WH_INVALID, "out has no data");
    assert_fails(wh_plan_create(NULL), WH_INVALID, "plan is NULL");
    assert_fails(wh_plan_prepare(NULL, &desc, NULL), WH_INVALID, "plan is NULL");
    assert_fails(wh_plan_run(NULL, &q, &kv, &out, NULL), WH_INVALID, "plan is NULL");
    wh_plan_destroy(NULL);
}

static void an_empty_call_needs_no_data(void **state) {
    (void)state;
    wh_attention_desc empty = {.batch = 2, .heads = 4, .head_dim = 8};
    assert_ok(wh_attention(&empty, &(wh_tensor){0}, &(wh_kv){0}, &(wh_tensor){0}, NULL));
}

static void a_refused_preparation_leaves_the_plan_as_it_was(void **state) {
    (void)state;
    start_with_tensors();
    wh_plan *plan;
    assert_ok(wh_plan_create(&plan));
    assert_fails(wh_plan_run(plan, &q, &kv, &out, NULL), WH_INVALID, "has not been prepared");
    assert_ok(wh_plan_prepare(plan, &desc, NULL));
    wh_attention_desc bad = {.heads = 3, .head_dim = 1, .queries = 1, .keys = -1};
    assert_fails(wh_plan_prepare(plan, &bad, NULL), WH_INVALID, "-1 keys");
    assert_ok(wh_plan_run(plan, &q, &kv, &out, NULL));
    float want[OUTPUTS];
    assert_ok(wh_attention(&desc, &q, &kv, &(wh_tensor){.data = want}, NULL));
    assert_same_bits(output, want, OUTPUTS);
    wh_plan_destroy(plan);
}

static void bad_options_are_refused(void **state) {
    (void)state;
    static const float bad[] = {-1, NAN, INFINITY};
    static const int32_t offsets[] = {0, INT32_MIN};
    for (int i = 0; i < COUNT(bad); i++) assert_refused(tensors, desc.softcap = bad[i], "softcap");
    assert_refused(tensors, desc.window = -1, "window is -1");
    assert_refused(tensors, desc.query_offsets = offsets, "a query offset is -2147483648");
    assert_refused(mask, extras.mask.type = WH_INT8, "the mask is int8");
    assert_refused(mask, extras.mask.width = -1, "the mask's width is -1");
    assert_refused(mask, extras.mask.query_stride = INT64_MAX, "the mask has a stride of");
}

static void bad_row_pages_are_refused(void **state) {
    (void)state;
    assert_refused(rows, rows.page_tokens = 0, "page_tokens is 0");
    assert_refused(rows, rows.page_tokens = 4, "reaches 70 tokens, but its page table covers 20");
    assert_refused(rows, rows.page_count = 1, "but page_count is 1");
    assert_refused(rows, rows.page_count = -1, "page_count is -1");
    assert_refused(rows, rows.tables = NULL, "tables is NULL");
    assert_refused(rows, rows.v.data = NULL, "v has no data");
    assert_refused(rows, rows.k.type = WH_INT8, "k is int8");
    assert_refused(rows, kv.pages = &pages, "only one of");
}

static void a_latent_cannot_be_narrower_than_its_value(void **state) {
    (void)state;
    assert_refused(tensors, (kv.v = kv.k, desc.head_dim = 4, desc.value_dim = 8), "value_dim is 8");
    assert_refused(pages, (pages.shape.latent = true, pages.shape.head_dim = 4), "value_dim is 8");
}

/* An idle engine's arrays still hold its last request's counts. */
static void counts_for_no_sequences_are_refused(void **state) {
    (void)state;
    const int32_t stale[] = {1};
    assert_refused(tensors, (desc.batch = 0, desc.key_counts = stale), "batch is 0");
    assert_refused(tensors, (desc.batch = 0, desc.query_counts = stale), "batch is 0");
    wh_plan *plan;
    assert_ok(wh_plan_create(&plan));
    assert_fails(wh_plan_prepare(plan, &desc, NULL), WH_INVALID, "batch is 0");
    wh_plan_destroy(plan);
    extras.lse = output;
    assert_fails(wh_attention_backward(&desc, &q, &kv, &out, &extras, &(wh_gradients){q}),
                 WH_INVALID, "batch is 0");

    wh_new_tokens tokens = {.token_counts = stale, .k = kv.k, .v = kv.v};
    assert_fails(wh_pages_write(&pages, stale, &tokens), WH_INVALID, "batch is 0");
    wh_cache *cache;
    wh_sequence *sequence;
    assert_ok(wh_cache_create(&(wh_cache_desc){.shape = pages.shape, .max_tokens = 64}, &cache));
    assert_ok(wh_sequence_create(cache, &sequence));
    assert_fails(wh_cache_append(&sequence, 0, &tokens), WH_INVALID, "batch is 0");
    assert_int_equal(wh_sequence_length(sequence), 0);
    wh_cache_destroy(cache);

    wh_rope_desc rope = {
        .token_counts = stale, .heads = 4, .head_dim = 8, .rope.style = WH_ROPE_HALF};
    assert_fails(wh_rope_apply(&rope, &q, &out), WH_INVALID, "batch is 0");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(heads_that_do_not_divide_are_refused),
        cmocka_unit_test(sizes_out_of_range_are_refused),
        cmocka_unit_test(a_negative_or_endless_scale_is_refused),
        cmocka_unit_test(bad_tensors_are_refused),
        cmocka_unit_test(bad_pages_and_tables_are_refused),
        cmocka_unit_test(a_message_holds_no_control_codes),
        cmocka_unit_test(a_bad_page_is_found_anywhere_in_a_long_table),
        cmocka_unit_test(a_write_past_the_page_table_changes_nothing),
        cmocka_unit_test(sequences_that_do_not_match_are_refused),
        cmocka_unit_test(null_arguments_are_refused),
        cmocka_unit_test(an_empty_call_needs_no_data),
        cmocka_unit_test(a_refused_preparation_leaves_the_plan_as_it_was),
        cmocka_unit_test(counts_for_no_sequences_are_refused),
        cmocka_unit_test(bad_options_are_refused),
        cmocka_unit_test(bad_row_pages_are_refused),
        cmocka_unit_test(a_latent_cannot_be_narrower_than_its_value),
    };
    seed_random(0);
    return RUN_TESTS(tests);
}
