/* A caller's thread pool gives the same bits as one thread, however it orders the tasks. */
#include <dirent.h>
#include <pthread.h>

#include "cache_support.h"
#include "layer_support.h"

enum { THREADS = 5 };

typedef struct call {
    wh_executor_task *task;
    void *argument;
    int index;
} call;

static void *make_call(void *context) {
    const call *c = context;
    c->task(c->argument, c->index);
    return NULL;
}

static pthread_attr_t small_stack; /* as much as base.h asks for */

/* How many tasks the pool runs at once, and how many it has been given. */
static int width, given;

/* In a random order, on new threads, `width` at a time. A width of 0 stays on this thread. */
static void run_shuffled(void *context, int count, wh_executor_task *task, void *argument) {
    assert_ptr_equal(context, &width);
    assert_in_range(count, 2, THREADS);
    given += count;
    const int32_t *order = random_order(count);
    for (int i = 0; !width && i < count; i++) task(argument, order[i]);
    for (int first = 0; width && first < count; first += width) {
        pthread_t threads[THREADS];
        call calls[THREADS];
        int started = 0;
        for (; started < width && first + started < count; started++) {
            calls[started] = (call){task, argument, order[first + started]};
            assert_false(
                pthread_create(&threads[started], &small_stack, make_call, &calls[started]));
        }
        while (started--) pthread_join(threads[started], NULL);
    }
}

static int threads_alive(void) {
    DIR *folder = opendir("/proc/self/task");
    assert_non_null(folder);
    int count = 0;
    for (const struct dirent *entry; (entry = readdir(folder));) count += entry->d_name[0] != '.';
    closedir(folder);
    return count;
}

/* `compute` gives `floats` results with that many threads. */
static void assert_pools_agree(float *(*compute)(int threads), int64_t floats) {
    const float *want = compute(1);
    int before = threads_alive();
    assert_ok(wh_set_executor(&(wh_executor){run_shuffled, &width, THREADS}));
    for (width = 0; width <= THREADS; width++) {
        given = 0;
        assert_same_bits(compute(0), want, floats);
        assert_true(given >= THREADS);
        if (!width) assert_true(threads_alive() <= before); /* OpenMP started none */
    }
    assert_ok(wh_set_executor(NULL));
}

static problem mqa;

static float *decode(int threads) {
    mqa.desc.threads = threads;
    return attend_tensors(&mqa);
}

static void one_kv_head_is_decoded_on_the_pool(void **state) {
    (void)state;
    mqa = make_problem(
        (wh_attention_desc){.heads = 32, .kv_heads = 1, .head_dim = 64, .queries = 1, .keys = 9000},
        WH_BF16);
    assert_pools_agree(decode, mqa.outputs);
}

/* d_q, d_k, d_v and the gradient of any mask, which all rows share, one after another. */
static float *differentiate(int threads) {
    mqa.desc.threads = threads;
    int64_t keys = mqa.keys * mqa.desc.head_dim;
    wh_kv kv = {.k = mqa.k, .v = mqa.v};
    wh_tensor out = filled_tensor(WH_F32, mqa.outputs, NAN);
    wh_extras extras = {mqa.extras.mask,
                        .lse = allocate(mqa.queries * mqa.desc.heads, sizeof(float))};
    assert_ok(wh_attention(&mqa.desc, &mqa.q, &kv, &out, &extras));
    float *all = filled_tensor(WH_F32, mqa.outputs + 2 * keys + extras.mask.width, NAN).data;
    wh_gradients g = {mqa.q, NULL, {all}, {all + mqa.outputs}, {all + mqa.outputs + keys}};
    wh_score_array d_mask = {memset(all + mqa.outputs + 2 * keys, 0, 4UL * extras.mask.width),
                             WH_F32, WH_BROADCAST, WH_BROADCAST, WH_BROADCAST};
    if (extras.mask.data) g.d_mask = &d_mask;
    assert_ok(wh_attention_backward(&mqa.desc, &mqa.q, &kv, &out, &extras, &g));
    return all;
}

/* Here each band of rows waits for the one before it. */
static void the_backward_pass_ends_in_any_order_of_tasks(void **state) {
    (void)state;
    mqa = make_problem((wh_attention_desc){.heads = 16,
                                           .kv_heads = 1,
                                           .head_dim = 16,
                                           .queries = 300,
                                           .keys = 300,
                                           .causal = true},
                       WH_F32);
    assert_pools_agree(differentiate, mqa.outputs + 2 * mqa.keys * mqa.desc.head_dim);
}

/* More sequences are shared among the threads than there are threads, so a late one also waits for
 * an early one's array of totals. */
static void a_ragged_backward_pass_ends_in_any_order_of_tasks(void **state) {
    (void)state;
    static const int32_t counts[] = {260, 200, 160, 125, 100, 80, 62, 50};
    mqa = make_problem((wh_attention_desc){.batch = COUNT(counts),
                                           .heads = 16,
                                           .kv_heads = 1,
                                           .head_dim = 16,
                                           .query_counts = counts,
                                           .key_counts = counts,
                                           .causal = true},
                       WH_F32);
    assert_pools_agree(differentiate, mqa.outputs + 2 * mqa.keys * mqa.desc.head_dim);
}

/* The mask's columns are a long sequence's last tiles, and a short one's first. */
static void a_mask_on_the_last_keys_is_summed_in_one_order(void **state) {
    (void)state;
    enum { WIDTH = 100 };
    static const int32_t counts[] = {9000, 128, 7000, 130, 5000, 100};
    mqa = make_problem((wh_attention_desc){.batch = COUNT(counts),
                                           .heads = 4,
                                           .kv_heads = 1,
                                           .head_dim = 16,
                                           .queries = 20,
                                           .key_counts = counts},
                       WH_F32);
    mqa.extras.mask = (wh_mask){random_tensor(WH_F32, WIDTH, 1).data, .width = WIDTH,
                                .query_stride = WH_BROADCAST};
    assert_pools_agree(differentiate, mqa.outputs + 2 * mqa.keys * mqa.desc.head_dim + WIDTH);
}

enum { HIDDEN = 256, TOKENS = 150 };

/* Packing, projections, RoPE, appending to a cache and attention. */
static float *pass_through_layer(int threads) {
    seed_random(1);
    wh_layer_desc desc = with_weights(
        (wh_layer_desc){.hidden = HIDDEN, .heads = 4, .kv_heads = 1, .rope.style = WH_ROPE_HALF},
        WH_F32);
    desc.threads = threads;
    float *x = random_tensor(WH_F32, TOKENS * HIDDEN, 1).data;
    wh_layer *layer;
    wh_sequence *sequence;
    wh_step *pass;
    assert_ok(wh_layer_create(&desc, &layer));
    wh_cache *cache =
        create_cache(&(wh_cache_desc){.shape = wh_layer_kv_shape(layer), .max_tokens = TOKENS});
    assert_ok(wh_sequence_create(cache, &sequence));
    assert_ok(wh_step_create(&pass));
    wh_step_desc batch = {
        .tokens = TOKENS, .sequences = &sequence, .causal = true, .threads = threads};
    assert_ok(wh_step_prepare(pass, layer, &batch));
    assert_ok(wh_layer_forward(layer, pass, 0, x, x));
    wh_step_destroy(pass);
    wh_cache_destroy(cache);
    wh_layer_destroy(layer);
    return x;
}

static void a_whole_layer_runs_on_the_pool(void **state) {
    (void)state;
    assert_pools_agree(pass_through_layer, TOKENS * HIDDEN);
}

static void *count_threads(void *count) {
    *(int *)count = wh_default_threads();
    return NULL;
}

static void an_executor_is_checked_and_serves_only_its_thread(void **state) {
    (void)state;
    int usual = wh_default_threads(), elsewhere;
    assert_ok(wh_set_executor(&(wh_executor){run_shuffled, .threads = 999}));
    assert_fails(wh_set_executor(&(wh_executor){.threads = 2}), WH_INVALID, "run is NULL");
    assert_fails(wh_set_executor(&(wh_executor){run_shuffled}), WH_INVALID, "threads is 0");
    assert_int_equal(wh_default_threads(), 999);
    pthread_t other;
    assert_false(pthread_create(&other, NULL, count_threads, &elsewhere));
    pthread_join(other, NULL);
    assert_int_equal(elsewhere, usual);
    assert_ok(wh_set_executor(NULL));
    assert_int_equal(wh_default_threads(), usual);
}

#define TEST(name) cmocka_unit_test_teardown(name, clean_up)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(one_kv_head_is_decoded_on_the_pool),
        TEST(the_backward_pass_ends_in_any_order_of_tasks),
        TEST(a_ragged_backward_pass_ends_in_any_order_of_tasks),
        TEST(a_mask_on_the_last_keys_is_summed_in_one_order),
        TEST(a_whole_layer_runs_on_the_pool),
        TEST(an_executor_is_checked_and_serves_only_its_thread),
    };
    seed_random(0);
    pthread_attr_init(&small_stack);
#if !defined(__SANITIZE_ADDRESS__) && !defined(__clang__) /* instrumented frames are larger */
    pthread_attr_setstacksize(&small_stack, 256 << 10);
#endif
    return RUN_TESTS(tests);
}
