/* How MQA decode at batch 1 is divided among more threads than a test machine has. It reads the
 * plan and runs nothing, and prints the table of docs/architecture.md. */
#include "attention/plan.h"
#include "support.h"

enum { HEADS = 32, WIDTH = 128, MOST_THREADS = 128 };

static const int thread_counts[] = {16, 24, 32, 48, 64, 96, 128};

static wh_plan *plan_for(int keys, int threads) {
    wh_plan *plan;
    assert_ok(wh_plan_create(&plan));
    wh_attention_desc desc = {1, HEADS, 1, WIDTH, .queries = 1, .keys = keys, .threads = threads};
    assert_ok(wh_plan_prepare(plan, &desc, NULL));
    return plan;
}

/* The mean of the threads' products over the most that one has, if each takes the next share as
 * soon as it is free. */
static double balance_of(const wh_plan *plan, int keys, int threads) {
    int64_t loads[MOST_THREADS] = {0}, total = 0, most = 0;
    for (int64_t share = 0, t = 0; share < plan->share_count; share++) {
        int64_t *least = loads;
        for (int i = 1; i < threads; i++)
            if (loads[i] < *least) least = &loads[i];
        for (; t < plan->share_ends[share]; t++) {
            const wh_task *task = &plan->tasks[t];
            int64_t products = (int64_t)plan->blocks[task->block].rows * (task->end - task->begin);
            *least += products, total += products;
        }
        if (*least > most) most = *least;
    }
    assert_int_equal(total, (int64_t)HEADS * keys);
    return (double)total / threads / (double)most;
}

static void the_work_is_balanced(void **state) {
    (void)state;
    for (int trial = 0; trial < 400; trial++) {
        seed_random(trial);
        int threads = RANDOM_OF(thread_counts), keys = random_int(256, 512) * threads << trial % 10;
        wh_plan *plan = plan_for(keys, threads);
        double balance = balance_of(plan, keys, threads);
        if (balance < (keys < 4096 * threads ? 0.5 : 0.85))
            fail_msg("%d keys on %d threads have a balance of %.2f", keys, threads, balance);
        wh_plan_destroy(plan);
    }
}

/* Planning takes a few steps for each task, and merging a row takes one for each of its block's. */
static void planning_and_merging_do_not_grow_with_the_context(void **state) {
    (void)state;
    for (int t = 0; t < COUNT(thread_counts); t++)
        for (int64_t keys = 1000; keys <= WH_MAX_TOKENS; keys = keys * 3 / 2) {
            wh_plan *plan = plan_for((int)keys, thread_counts[t]);
            assert_in_range(plan->task_count, 1, 24 * thread_counts[t]);
            if (!wh_merges_in_parallel(plan)) assert_in_range(plan->partial_count, 0, 8 * HEADS);
            wh_plan_destroy(plan);
        }
}

static void usual_contexts_are_well_balanced(void **state) {
    (void)state;
    static const int contexts[] = {8000, 32000, 128000, 1000000, 100000000};
    for (int c = 0; c < COUNT(contexts); c++) {
        print_message("| %d |", contexts[c]);
        for (int threads = 16; threads <= MOST_THREADS; threads *= 2) {
            wh_plan *plan = plan_for(contexts[c], threads);
            double balance = balance_of(plan, contexts[c], threads);
            print_message(" %.0f%%, %d |", 100 * balance, plan->blocks->tasks);
            assert_true(balance > (c ? 0.9 : 0.6));
            wh_plan_destroy(plan);
        }
        print_message("\n");
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_work_is_balanced),
        cmocka_unit_test(planning_and_merging_do_not_grow_with_the_context),
        cmocka_unit_test(usual_contexts_are_well_balanced),
    };
    return RUN_TESTS(tests);
}
