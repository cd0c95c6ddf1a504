/* The prefix index: what it finds, what it must not, and what it evicts. */
#include "cache_support.h"

static wh_cache_desc desc;
static wh_cache *cache;

/* One layer without a window, and one with this one. */
static void start(int pages, int window, int window_pages) {
    static int32_t windows[2];
    windows[1] = window;
    desc = (wh_cache_desc){.layers = 2,
                           .shape = {.kv_heads = 1, .head_dim = 16},
                           .windows = windows,
                           .max_tokens = pages * PAGE,
                           .max_window_tokens = window_pages * PAGE};
    cache = create_cache(&desc);
}

static int finish(void **state) {
    wh_cache_destroy(cache);
    return clean_up(state);
}

static text *variant(int number) {
    text *t = new_text(NULL);
    write_tokens(t, 0, number);
    return t;
}

static int find(text *t, int count) {
    wh_prompt prompt = prompt_of(t, count);
    assert_ok(wh_prefix_find(cache, &prompt, &t->sequence));
    assert_true(text_is_right(&desc, t));
    return wh_sequence_length(t->sequence);
}

static int hit(text *t, int count) {
    int length = find(t, count);
    wh_sequence_release(t->sequence);
    return length;
}

static void insert(const text *t) {
    wh_prompt prompt = prompt_of(t, wh_sequence_length(t->sequence));
    assert_ok(wh_prefix_insert(t->sequence, &prompt));
}

/* A request, as a server runs it. Returns the tokens that it did not compute. */
static int serve(text *t, int count, int chunk) {
    int found = find(t, count);
    for (int done = found; done < count; done += chunk) {
        assert_ok(grow(&desc, t, chunk < count - done ? chunk : count - done));
        insert(t);
    }
    wh_sequence_release(t->sequence);
    return found;
}

static void whole_pages_outlive_their_sequence(void **state) {
    (void)state;
    start(8, 0, 0);
    assert_int_equal(serve(variant(0), 2 * PAGE + 30, 50), 0);
    assert_pages(cache, 0, 2);
    assert_int_equal(find(variant(0), 5 * PAGE), 2 * PAGE);
    assert_pages(cache, 2, 0);
}

static void a_hit_compares_tokens_parent_and_salt(void **state) {
    (void)state;
    start(16, 0, 0);
    serve(variant(0), 3 * PAGE, PAGE);
    text *one_token = variant(0), *first_page = variant(1), *salted = variant(0);
    one_token->tokens[PAGE + 1] = 321;
    assert_int_equal(hit(one_token, 4 * PAGE), PAGE);
    write_tokens(first_page, PAGE, 0);
    serve(first_page, PAGE, PAGE);
    assert_int_equal(hit(first_page, 4 * PAGE), PAGE);
    salted->salt = 's';
    assert_int_equal(serve(salted, 2 * PAGE, PAGE), 0);
    assert_int_equal(hit(salted, 4 * PAGE), 2 * PAGE);
    salted->salt = 't';
    assert_int_equal(hit(salted, 4 * PAGE), 0);
}

static void the_last_token_is_left_to_compute_in_a_copy(void **state) {
    (void)state;
    start(2, 0, 0);
    serve(variant(0), PAGE, PAGE);
    text *again = variant(0);
    assert_int_equal(find(again, PAGE), PAGE - 1);
    write_tokens(again, PAGE - 1, 1);
    assert_ok(grow(&desc, again, 1));
    assert_pages(cache, 1, 1);
    assert_int_equal(hit(variant(0), PAGE + 1), PAGE);
    assert_int_equal(hit(variant(0), 1), 0);
    assert_int_equal(hit(variant(0), 0), 0);
}

static void a_prompt_that_fills_the_pool_can_be_served_again(void **state) {
    (void)state;
    start(2, 0, 0);
    serve(variant(0), 2 * PAGE, PAGE);
    for (int i = 0; i < 3; i++) assert_int_equal(serve(variant(0), 2 * PAGE, PAGE), 2 * PAGE - 1);
}

static void the_least_recently_used_pages_go_when_room_is_needed(void **state) {
    (void)state;
    start(6, 0, 0);
    for (int number = 0; number < 3; number++) serve(variant(number), 2 * PAGE, PAGE);
    assert_pages(cache, 0, 6);
    hit(variant(0), 3 * PAGE);
    serve(variant(3), 3 * PAGE, PAGE);
    const int kept[] = {2, 0, 1, 3};
    for (int i = 0; i < COUNT(kept); i++)
        assert_int_equal(hit(variant(i), 4 * PAGE), kept[i] * PAGE);
}

static void an_append_that_cannot_fit_evicts_nothing(void **state) {
    (void)state;
    start(3, 0, 0);
    serve(variant(1), 2 * PAGE, PAGE);
    assert_fails(grow(&desc, new_text(cache), 3 * PAGE + 1), WH_FULL, "max_tokens");
    assert_pages(cache, 0, 2);
}

static void finished_and_cancelled_requests_leave_no_live_page(void **state) {
    (void)state;
    start(7, 0, 0);
    for (int request = 0; request < 30; request++) {
        text *t = variant(request % 4);
        serve(t, 100 + 9 * request, 70);
        int32_t found = find(t, 6 * PAGE), count = 20;
        assert_ok(append_layer(&(step){&desc, 1, 1, &t, &found, &count}, 0));
        wh_sequence_release(t->sequence);
        assert_int_equal(wh_cache_get_usage(cache).live_pages, 0);
    }
    wh_prefix_clear(cache);
    assert_pages(cache, 0, 0);
}

static void sequences_that_computed_one_prompt_come_to_share_it(void **state) {
    (void)state;
    start(6, 0, 0);
    text *texts[] = {new_text(cache), new_text(cache)};
    for (int i = 0; i < 2; i++) assert_ok(grow(&desc, texts[i], 2 * PAGE + 5));
    for (int i = 0; i < 2; i++) insert(texts[i]);
    assert_pages(cache, 4, 0);
    for (int i = 0; i < 2; i++) assert_ok(grow(&desc, texts[i], 1));
}

static void a_rewritten_end_is_indexed_under_its_new_tokens(void **state) {
    (void)state;
    start(8, 0, 0);
    text *t = new_text(cache);
    assert_ok(grow(&desc, t, 3 * PAGE));
    insert(t);
    assert_ok(wh_sequence_truncate(t->sequence, PAGE + 3));
    write_tokens(t, PAGE + 3, 1);
    assert_ok(grow(&desc, t, 3 * PAGE));
    insert(t);
    assert_int_equal(hit(t, 5 * PAGE), 4 * PAGE);
    assert_int_equal(hit(variant(0), 5 * PAGE), 3 * PAGE);
}

static void a_hit_needs_only_its_own_window(void **state) {
    (void)state;
    start(16, 70, 4);
    serve(variant(0), 8 * PAGE, PAGE);
    assert_pages(cache, 0, 8 + 4);
    assert_int_equal(hit(variant(0), 9 * PAGE), 8 * PAGE);
    assert_int_equal(hit(variant(0), 6 * PAGE + 1), 6 * PAGE);
    assert_int_equal(hit(variant(0), 6 * PAGE), 0);
    assert_int_equal(serve(variant(0), 3 * PAGE, PAGE), 0);
    assert_int_equal(hit(variant(0), 5 * PAGE), 3 * PAGE);
}

static void a_conversation_indexed_only_at_its_end_can_be_continued(void **state) {
    (void)state;
    start(16, 70, 0);
    text *t = new_text(cache);
    for (int i = 0; i < 4 * PAGE + 40; i++) assert_ok(grow(&desc, t, 1));
    insert(t);
    assert_int_equal(hit(variant(0), 6 * PAGE), 4 * PAGE);
    assert_int_equal(hit(variant(0), 3 * PAGE), 0);
}

static void bad_prompts_are_refused(void **state) {
    (void)state;
    start(1, 0, 0);
    text *t = new_text(cache);
    wh_prompt longer = prompt_of(t, 1);
    assert_fails(wh_prefix_insert(t->sequence, &longer), WH_INVALID, "count is 1");
    assert_fails(wh_prefix_find(cache, &(wh_prompt){.count = 1}, &t->sequence), WH_INVALID,
                 "tokens");
    assert_fails(wh_prefix_find(cache, &(wh_prompt){.salt_bytes = 1}, &t->sequence), WH_INVALID,
                 "salt");
}

#define TEST(name) cmocka_unit_test_teardown(name, finish)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(whole_pages_outlive_their_sequence),
        TEST(a_hit_compares_tokens_parent_and_salt),
        TEST(the_last_token_is_left_to_compute_in_a_copy),
        TEST(a_prompt_that_fills_the_pool_can_be_served_again),
        TEST(the_least_recently_used_pages_go_when_room_is_needed),
        TEST(an_append_that_cannot_fit_evicts_nothing),
        TEST(finished_and_cancelled_requests_leave_no_live_page),
        TEST(sequences_that_computed_one_prompt_come_to_share_it),
        TEST(a_rewritten_end_is_indexed_under_its_new_tokens),
        TEST(a_hit_needs_only_its_own_window),
        TEST(a_conversation_indexed_only_at_its_end_can_be_continued),
        TEST(bad_prompts_are_refused),
    };
    return RUN_TESTS(tests);
}
