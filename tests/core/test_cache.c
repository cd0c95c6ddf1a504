/* Forks, windows, sizes, and where a cache puts its pages. */
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cache/pages.h"
#include "cache_support.h"

static wh_cache_desc desc;
static wh_cache *cache;

static void start(int pages, int window, int max_rewind) {
    desc = (wh_cache_desc){.layers = 2,
                           .shape = {.kv_heads = 1, .head_dim = 16},
                           .window = window,
                           .max_tokens = pages * PAGE,
                           .max_rewind = max_rewind};
    cache = create_cache(&desc);
}

static int finish(void **state) {
    wh_cache_destroy(cache);
    cache = NULL;
    return clean_up(state);
}

static text *text_of(int length) {
    text *t = new_text(cache);
    assert_ok(grow(&desc, t, length));
    return t;
}

static text *fork_of(const text *parent, int variant) {
    text *child = memcpy(new_text(NULL), parent, sizeof *parent);
    assert_ok(wh_sequence_fork(parent->sequence, &child->sequence));
    write_tokens(child, wh_sequence_length(child->sequence), variant);
    return child;
}

/* Appends to every layer, where the content does not matter. */
static void add_zeros(wh_sequence **sequences, int batch, int count) {
    static float zeros[1024];
    wh_tensor rows = {zeros, WH_F32, WH_BROADCAST, WH_BROADCAST, WH_BROADCAST};
    wh_new_tokens tokens = {.batch = batch, .tokens = count, .k = rows, .v = rows, .threads = 1};
    for (int layer = 0; layer < desc.layers; layer++)
        assert_ok(wh_cache_append(sequences, layer, &tokens));
}

static wh_sequence **empty_sequences(int count) {
    wh_sequence **sequences = allocate(count, sizeof(wh_sequence *));
    for (int b = 0; b < count; b++) assert_ok(wh_sequence_create(cache, &sequences[b]));
    return sequences;
}

/* ---- Forks ---- */

static void a_fork_copies_only_the_page_that_it_writes(void **state) {
    (void)state;
    start(8, 0, 0);
    text *parent = text_of(2 * PAGE + 10), *child = fork_of(parent, 1);
    assert_pages(cache, 3, 0);
    assert_ok(grow(&desc, child, 5));
    assert_ok(grow(&desc, parent, 5));
    assert_pages(cache, 4, 0);
    wh_sequence_release(parent->sequence);
    assert_pages(cache, 3, 0);
    assert_true(text_is_right(&desc, child));
}

static void writing_after_a_truncation_leaves_the_sharers_alone(void **state) {
    (void)state;
    start(8, 0, 0);
    text *parent = text_of(2 * PAGE), *child = fork_of(parent, 1);
    assert_ok(wh_sequence_truncate(child->sequence, 21));
    write_tokens(child, 21, 1);
    assert_ok(grow(&desc, child, PAGE));
    assert_true(text_is_right(&desc, parent));
}

static void the_last_sharer_in_a_batch_needs_no_copy(void **state) {
    (void)state;
    start(3, 0, 0);
    text *first = text_of(10),
         *texts[] = {first, fork_of(first, 1), fork_of(first, 2), fork_of(first, 3)};
    step s = {&desc, 4, 1, texts, (int32_t[]){10, 10, 10, 10}, (int32_t[]){1, 1, 1, 1}};
    assert_fails(append_layer(&s, 0), WH_FULL, "need 3 more pages of 64 tokens, and 2 of its 3");
    s.batch = 3;
    assert_int_equal(append_layer(&s, 0), WH_FULL);
    assert_pages(cache, 1, 0);
    wh_sequence_release(texts[3]->sequence);
    for (int layer = 0; layer < desc.layers; layer++) {
        assert_ok(append_layer(&s, layer));
        assert_true(layer_is_right(&s, layer));
    }
}

static void half_a_step_can_be_undone_but_not_forked(void **state) {
    (void)state;
    start(8, 4, 0);
    text *t = text_of(3 * PAGE);
    assert_ok(append_layer(&(step){&desc, 1, 1, &t, &(int32_t){3 * PAGE}, &(int32_t){200}}, 0));
    wh_sequence *child;
    assert_fails(wh_sequence_fork(t->sequence, &child), WH_INVALID, "192 to 392 tokens");
    assert_ok(wh_sequence_truncate(t->sequence, wh_sequence_length(t->sequence)));
    assert_pages(cache, 1, 0);
    assert_ok(grow(&desc, fork_of(t, 1), 10));
}

/* ---- Windows ---- */

static void a_window_keeps_what_a_chunks_first_query_sees(void **state) {
    (void)state;
    start(8, 2 * PAGE, 0);
    text *t = text_of(3 * PAGE);
    assert_ok(grow(&desc, t, 5 * PAGE));
    assert_pages(cache, 7, 0);
    assert_ok(grow(&desc, t, 1));
    assert_pages(cache, 3, 0);
}

static void nothing_reaches_what_a_window_gave_back(void **state) {
    (void)state;
    start(8, 10, 0);
    text *t = text_of(3 * PAGE);
    assert_ok(grow(&desc, t, 1));
    assert_int_equal(wh_sequence_min_length(t->sequence), 2 * PAGE + 9);
    assert_fails(wh_sequence_truncate(t->sequence, 2 * PAGE + 8), WH_INVALID, "below 137");

    wh_tensor q = filled_tensor(WH_F32, 16, 1), out = filled_tensor(WH_F32, 16, 0);
    wh_attention_desc wide = {.heads = 1, .head_dim = 16, .queries = 1, .keys = 3 * PAGE + 1};
    assert_fails(wh_attention(&wide, &q, &(wh_kv){.sequences = &t->sequence}, &out, NULL),
                 WH_INVALID, "given back");

    assert_ok(wh_sequence_truncate(t->sequence, 2 * PAGE + 9));
    assert_ok(grow(&desc, t, 1));
    assert_ok(wh_sequence_truncate(t->sequence, 0));
    assert_ok(grow(&desc, t, 20));
}

static void max_rewind_tokens_can_always_be_taken_back(void **state) {
    (void)state;
    start(4, PAGE + 1, 7);
    text *t = text_of(7);
    for (int length = 7; length < 5 * PAGE; length++) {
        assert_ok(grow(&desc, t, 1));
        text *draft = fork_of(t, 1);
        assert_ok(wh_sequence_truncate(draft->sequence, length - 7));
        assert_true(text_is_right(&desc, draft));
        wh_sequence_release(draft->sequence);
    }
}

static void a_window_outruns_its_pool(void **state) {
    (void)state;
    start(3, 100, 0);
    text *t = new_text(cache);
    for (int length = 0; length < 18 * PAGE + 48; length += 16) assert_ok(grow(&desc, t, 16));
    assert_fails(grow(&desc, t, 17), WH_FULL, "max_window_tokens");
}

static void a_window_takes_no_more_memory_as_the_context_grows(void **state) {
    (void)state;
    start(100000, 20 * PAGE, 0);
    wh_sequence **sequences = empty_sequences(3);
    for (int page = 0; page < 2000; page++) add_zeros(sequences, 3, PAGE);
    wh_cache_usage usage = wh_cache_get_usage(cache);
    assert_int_equal(usage.live_pages, 3 * 21);
    assert_in_range(usage.touched_bytes, usage.live_bytes, 2 * usage.live_bytes);
}

/* ---- Sizes ---- */

static void a_hybrid_model_is_measured_with_its_windows(void **state) {
    (void)state;
    int32_t windows[36];
    for (int layer = 0; layer < 36; layer++) windows[layer] = layer % 2 ? 0 : 128;
    wh_cache_desc gpt_oss = {.layers = 36,
                             .shape = {.kv_heads = 8, .head_dim = 64, .type = WH_BF16},
                             .windows = windows};
    wh_cache_size size;
    assert_ok(wh_cache_measure(&gpt_oss, 8192, 1, &size));
    assert_int_equal(size.exact_bytes, 306708480);
    assert_int_equal(size.token_bytes * 8192, 603979776);
    assert_int_equal(size.window_token_bytes, 18 * 2048);
}

static void a_latent_is_measured_once(void **state) {
    (void)state;
    wh_cache_desc deepseek = {
        .layers = 61,
        .shape = {
            .kv_heads = 1, .head_dim = 576, .value_dim = 512, .type = WH_BF16, .latent = true}};
    wh_cache_size size;
    assert_ok(wh_cache_measure(&deepseek, 1, 1, &size));
    assert_int_equal(size.token_bytes, 70272);
}

static void the_measured_room_is_what_the_cache_takes(void **state) {
    const wh_kv_shape shapes[] = {{.kv_heads = 2, .head_dim = 8},
                                  {.kv_heads = 1, .head_dim = 40, .type = WH_BF16},
                                  {.kv_heads = 3, .head_dim = 5, .type = WH_F16}};
    const int32_t windows[] = {100, 0, 100}, steps[] = {1, 3, 67, 201};
    for (int i = 0; i < COUNT(steps); i++, finish(state)) {
        desc = (wh_cache_desc){.layers = 3, .shapes = shapes, .windows = windows, .max_rewind = 40};
        int length = 300 * steps[i];
        wh_cache_size size;
        assert_ok(wh_cache_measure(&desc, length, steps[i], &size));
        desc.max_tokens = size.max_tokens;
        desc.max_window_tokens = size.max_window_tokens;
        cache = create_cache(&desc);
        assert_int_equal(wh_cache_get_usage(cache).total_bytes, size.peak_bytes);
        wh_sequence **sequence = empty_sequences(1);
        int64_t most_in_windows = 0;
        for (int done = steps[i]; done <= length; done += steps[i]) {
            add_zeros(sequence, 1, steps[i]);
            int64_t pages = wh_cache_get_usage(cache).live_pages - (done + PAGE - 1) / PAGE;
            most_in_windows = wh_max(most_in_windows, pages);
        }
        assert_int_equal(most_in_windows * PAGE, size.max_window_tokens);
    }
}

static void bad_descriptions_are_refused(void **state) {
    (void)state;
    wh_kv_shape good = {.kv_heads = 1, .head_dim = 8}, huge = {.kv_heads = 4096, .head_dim = 1024};
    const struct {
        wh_cache_desc desc;
        wh_status status;
        const char *words;
    } cases[] = {
        {{.shape = good}, WH_INVALID, "max_tokens is 0"},
        {{.shape = good, .max_window_tokens = 64}, WH_INVALID, "max_tokens is 0"},
        {{.shape = good, .max_window_tokens = -1}, WH_INVALID, "max_window_tokens is -1"},
        {{.shape = good, .layers = 5000}, WH_INVALID, "layers is 5000"},
        {{.shape = good, .max_rewind = -1}, WH_INVALID, "max_rewind is -1"},
        {{.shape = good, .layers = 2, .windows = (int32_t[]){0, -3}},
         WH_INVALID,
         "layer 1: window"},
        {{.layers = 2, .shapes = (wh_kv_shape[]){good, {0}}}, WH_INVALID, "layer 1: kv_heads"},
        {{.shape = huge, .layers = 4096, .max_tokens = 1 << 30}, WH_NO_MEMORY, "overflows"},
    };
    for (int i = 0; i < COUNT(cases); i++)
        assert_fails(wh_cache_create(&cases[i].desc, &cache), cases[i].status, cases[i].words);
    assert_fails(wh_cache_measure(&cases[COUNT(cases) - 1].desc, 1 << 30, 1, &(wh_cache_size){0}),
                 WH_INVALID, "overflows");
}

/* ---- Placement ---- */

static void sequences_that_grow_in_turn_get_consecutive_pages(void **state) {
    (void)state;
    enum { BATCH = 16, PAGES = 64 };
    start(BATCH * PAGES, 0, 0);
    wh_sequence **sequences = empty_sequences(BATCH);
    for (int page = 0; page < PAGES; page++) add_zeros(sequences, BATCH, PAGE);
    assert_pages(cache, BATCH * PAGES, 0);
    for (int b = 0; b < BATCH; b++) {
        int breaks = 0;
        for (int i = 1; i < PAGES; i++)
            breaks += page_id(sequences[b], 0, i) != page_id(sequences[b], 0, i - 1) + 1;
        assert_in_range(breaks, 0, PAGES / 8 + 4);
    }
}

static void pages_kept_for_one_sequence_go_to_others_at_need(void **state) {
    (void)state;
    start(43, 0, 0);
    wh_sequence **sequences = empty_sequences(3);
    for (int page = 0; page < 9; page++) add_zeros(sequences, 3, PAGE);
    add_zeros(empty_sequences(16), 16, 1);
    assert_pages(cache, 43, 0);
}

static void nothing_stays_kept_for_a_released_sequence(void **state) {
    (void)state;
    start(16, 0, 0);
    wh_sequence **sequences = empty_sequences(5);
    for (int page = 0; page < 9; page++) add_zeros(&sequences[4], 1, PAGE);
    wh_sequence_release(sequences[4]);
    add_zeros(sequences, 4, 4 * PAGE);
    for (int b = 0; b < 4; b++)
        assert_int_equal(page_id(sequences[b], 0, 3), page_id(sequences[b], 0, 0) + 3);
}

static char *pool_data(wh_sequence *sequence) {
    wh_paged paged;
    assert_ok(wh_paged_of_sequences(&sequence, 1, 0, &paged));
    return paged.data;
}

static size_t resident_bytes(wh_sequence *sequence) {
    size_t unit = sysconf(_SC_PAGESIZE), total = wh_cache_get_usage(cache).total_bytes, bytes = 0;
    unsigned char *flags = allocate(total / unit, 1);
    assert_int_equal(mincore(pool_data(sequence), total, flags), 0);
    for (size_t i = 0; i < total / unit; i++) bytes += (flags[i] & 1) * unit;
    return bytes;
}

static void memory_is_touched_in_step_with_use(void **state) {
    (void)state;
    enum { BATCH = 100 };
    start(100000, 0, 0);
    wh_sequence **sequences = empty_sequences(BATCH);
    size_t page_bytes = 2 * PAGE * 2 * 16 * sizeof(float), peak = 0;
    seed_random(1);
    for (int turn = 0; turn < 20000; turn++) {
        wh_sequence **one = &sequences[turn < 20 * BATCH ? turn % BATCH : random_int(0, BATCH - 1)];
        if (turn > 20 * BATCH && !random_int(0, 20)) assert_ok(wh_sequence_truncate(*one, 0));
        else add_zeros(one, 1, PAGE);
        wh_cache_usage usage = wh_cache_get_usage(cache);
        if (usage.live_bytes > peak) peak = usage.live_bytes;
        assert_in_range(usage.touched_bytes, usage.live_bytes, 2 * peak + 8 * page_bytes);
    }

    assert_in_range(resident_bytes(sequences[0]), peak,
                    wh_cache_get_usage(cache).touched_bytes + (2 << 20));
}

/* Whether the system has been asked for huge pages there. */
static bool wants_huge_pages(wh_sequence *sequence) {
    FILE *maps = fopen("/proc/self/smaps", "r");
    assert_non_null(maps);
    bool found = false;
    char line[512];
    while (fgets(line, sizeof line, maps) && !(found && strstr(line, "VmFlags:"))) {
        char *end;
        uintptr_t begin = strtoull(line, &end, 16), data = (uintptr_t)pool_data(sequence);
        if (*end == '-') found = begin <= data && data < strtoull(end + 1, NULL, 16);
    }
    fclose(maps);
    return strstr(line, " hg");
}

static void linux_is_asked_for_huge_pages_only_once_a_cache_is_large(void **state) {
    (void)state;
    start(4096, 0, 0);
    wh_sequence **sequence = empty_sequences(1);
    size_t page_bytes = 2 * PAGE * 2 * 16 * sizeof(float);
    for (int turn = 0; turn < 300; turn++) {
        add_zeros(sequence, 1, turn ? PAGE : 3);
        size_t live = wh_cache_get_usage(cache).live_bytes;
        assert_in_range(resident_bytes(*sequence), 1, 2 * live + 8 * page_bytes);
        if (access("/sys/kernel/mm/transparent_hugepage", F_OK) == 0)
            assert_int_equal(wants_huge_pages(*sequence), live >= 1 << 20);
    }
}

#define TEST(name) cmocka_unit_test_teardown(name, finish)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_fork_copies_only_the_page_that_it_writes),
        TEST(writing_after_a_truncation_leaves_the_sharers_alone),
        TEST(the_last_sharer_in_a_batch_needs_no_copy),
        TEST(half_a_step_can_be_undone_but_not_forked),
        TEST(a_window_keeps_what_a_chunks_first_query_sees),
        TEST(nothing_reaches_what_a_window_gave_back),
        TEST(max_rewind_tokens_can_always_be_taken_back),
        TEST(a_window_outruns_its_pool),
        TEST(a_window_takes_no_more_memory_as_the_context_grows),
        TEST(a_hybrid_model_is_measured_with_its_windows),
        TEST(a_latent_is_measured_once),
        TEST(the_measured_room_is_what_the_cache_takes),
        TEST(bad_descriptions_are_refused),
        TEST(sequences_that_grow_in_turn_get_consecutive_pages),
        TEST(pages_kept_for_one_sequence_go_to_others_at_need),
        TEST(nothing_stays_kept_for_a_released_sequence),
        TEST(memory_is_touched_in_step_with_use),
        TEST(linux_is_asked_for_huge_pages_only_once_a_cache_is_large),
    };
    return RUN_TESTS(tests);
}
