/* The threading rules of the headers, for ThreadSanitizer, and threaded calls after a fork. */
#include <pthread.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/parallel.h"
#include "cache_support.h"

enum { THREADS = 4, PROMPT = 600, ROUNDS = 6 };

static const wh_cache_desc desc = {.layers = 2,
                                   .shape = {.kv_heads = 2, .head_dim = 32, .type = WH_BF16},
                                   .windows = (const int32_t[]){0, 100},
                                   .max_tokens = 40 * PAGE};

/* cmocka's assertions belong to the main thread, so the others return whether all went well. */
typedef struct worker {
    bool (*work)(struct worker *self);
    wh_cache *cache;
    text *text;
    int number;
    bool well;
} worker;

static void *run_worker(void *context) {
    worker *self = context;
    self->well = true;
    for (int round = 0; round < ROUNDS && self->well; round++) self->well = self->work(self);
    return NULL;
}

/* Each worker gets a text of its own, unless one is given. */
static void run_at_once(worker like) {
    worker workers[THREADS];
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        workers[i] = like;
        workers[i].number = i;
        if (!like.text) workers[i].text = new_text(NULL);
        assert_int_equal(pthread_create(&threads[i], NULL, run_worker, &workers[i]), 0);
    }
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    for (int i = 0; i < THREADS; i++) assert_true(workers[i].well);
}

/* Large enough for the library's own threads, in the append and in attention. */
static bool prefill(text *t, int length) {
    int32_t start = wh_sequence_length(t->sequence), count = length - start;
    step s = {&desc, 1, 2, &t, &start, &count};
    for (int layer = 0; layer < desc.layers; layer++)
        if (append_layer(&s, layer) != WH_OK || !layer_is_right(&s, layer)) return false;
    return true;
}

static bool use_a_new_cache(worker *self) {
    wh_cache *cache = NULL;
    bool well = wh_cache_create(&desc, &cache) == WH_OK &&
                wh_sequence_create(cache, &self->text->sequence) == WH_OK &&
                prefill(self->text, 200);
    wh_cache_destroy(cache);
    return well;
}

static void different_caches_are_independent(void **state) {
    (void)state;
    run_at_once((worker){.work = use_a_new_cache});
}

static bool read_and_save(worker *self) {
    wh_snapshot *saved = NULL;
    bool well = text_is_right(&desc, self->text) &&
                wh_cache_get_usage(self->cache).live_pages == 20 &&
                wh_sequence_min_length(self->text->sequence) == 0 &&
                wh_snapshot_save(self->text->sequence, &(wh_snapshot_desc){0}, "one") == WH_OK &&
                wh_snapshot_open("one", &saved) == WH_OK;
    wh_snapshot_destroy(saved);
    return well;
}

static void readers_share_a_cache_and_never_see_half_a_snapshot(void **state) {
    (void)state;
    wh_cache *cache = create_cache(&desc);
    text *t = new_text(cache);
    assert_true(prefill(t, PROMPT));
    run_at_once((worker){.work = read_and_save, .cache = cache, .text = t});
    wh_cache_destroy(cache);
}

static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;

static bool serve_a_request(worker *self) {
    text *t = self->text;
    write_tokens(t, PROMPT - 100, self->number);
    wh_prompt prompt = prompt_of(t, PROMPT);
    pthread_rwlock_wrlock(&lock);
    bool well = wh_prefix_find(self->cache, &prompt, &t->sequence) == WH_OK && prefill(t, PROMPT) &&
                wh_prefix_insert(t->sequence, &prompt) == WH_OK;
    pthread_rwlock_unlock(&lock);

    pthread_rwlock_rdlock(&lock);
    well = well && text_is_right(&desc, t);
    pthread_rwlock_unlock(&lock);

    pthread_rwlock_wrlock(&lock);
    wh_sequence_release(t->sequence);
    pthread_rwlock_unlock(&lock);
    return well;
}

static void a_read_write_lock_is_enough_to_share_a_cache(void **state) {
    (void)state;
    wh_cache *cache = create_cache(&desc);
    run_at_once((worker){.work = serve_a_request, .cache = cache});
    assert_int_equal(wh_cache_get_usage(cache).live_pages, 0);
    wh_cache_destroy(cache);
}

static bool fail_in_my_own_way(worker *self) {
    char words[32];
    snprintf(words, sizeof words, "layers is %d;", -1 - self->number);
    bool well = true;
    for (int i = 0; i < 1000 && well; i++)
        well = wh_cache_create(&(wh_cache_desc){.layers = -1 - self->number}, &self->cache) &&
               strstr(wh_last_error(), words);
    return well;
}

static void each_thread_has_its_own_message(void **state) {
    (void)state;
    run_at_once((worker){.work = fail_in_my_own_way});
}

enum { MOST_INDICES = 9 };

static void count_call(void *context, int64_t index, int number) {
    static const char ahead[1 << 16];
    wh_read_while_waiting((wh_read_ahead){ahead, sizeof ahead}, (wh_read_ahead){ahead + 1, index});
    ((int *)context)[index] += number < THREADS;
}

/* Each loop reads what the one before wrote. The pause lets the others fall asleep. */
static void run_loops(void *context) {
    for (int count = 0; count <= MOST_INDICES; count++) {
        if (count == MOST_INDICES / 2) usleep(5000);
        wh_parallel_for(count == 3 ? 2 : THREADS, count, count_call, context);
    }
}

static bool lead_a_team(worker *self) {
    (void)self;
    int calls[MOST_INDICES] = {0};
    wh_with_team(THREADS, run_loops, calls);
    for (int index = 0; index < MOST_INDICES; index++)
        if (calls[index] != MOST_INDICES - index) return false;
    return true;
}

static void a_standing_team_runs_each_index_of_each_loop_once(void **state) {
    (void)state;
    run_at_once((worker){.work = lead_a_team});
}

/* Under ThreadSanitizer, this needs the option die_after_fork=0. */
static void a_forked_child_makes_threaded_calls(void **state) {
    (void)state;
    wh_cache *cache = create_cache(&desc);
    text *t = new_text(cache);
    assert_true(prefill(t, PROMPT));
    pid_t child = fork();
    if (child == 0) {
        alarm(120); /* a hang ends as a failure */
        write_tokens(t, PROMPT, 1);
        bool well = prefill(t, 2 * PROMPT);
        wh_cache_destroy(cache);
        _exit(!well);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    assert_true(prefill(t, 2 * PROMPT));
    wh_cache_destroy(cache);
}

#define TEST(name) cmocka_unit_test_teardown(name, clean_up)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(different_caches_are_independent),
        TEST(readers_share_a_cache_and_never_see_half_a_snapshot),
        TEST(a_read_write_lock_is_enough_to_share_a_cache),
        TEST(each_thread_has_its_own_message),
        TEST(a_standing_team_runs_each_index_of_each_loop_once),
        TEST(a_forked_child_makes_threaded_calls),
    };
    return RUN_TESTS_IN_A_FOLDER(tests);
}
