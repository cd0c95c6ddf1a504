/* Hands libwritehead's loops to the threads that ggml has already started, pinned and woken. */
#include "team.h"

static void post(wh_ggml_team *team, int count, wh_executor_task *task, void *argument) {
    team->task = task;
    team->argument = argument;
    team->count = count;
    wh_progress_set(&team->posted, ++team->seen[0]);
}

static void run_loop(void *context, int count, wh_executor_task *task, void *argument) {
    wh_ggml_team *team = context;
    wh_progress_set(&team->finished, 0);
    post(team, count, task, argument);
    task(argument, 0);
    wh_progress_await(&team->finished, team->threads - 1);
}

static void stand_by(wh_ggml_team *team, int thread) {
    int loops = team->seen[thread];
    for (;;) {
        wh_progress_await(&team->posted, ++loops);
        if (!team->task) break;
        if (thread < team->count) team->task(team->argument, thread);
        atomic_fetch_add_explicit(&team->finished, 1, memory_order_release);
    }
    team->seen[thread] = loops;
}

void wh_ggml_team_run(wh_ggml_team *team, int thread, int threads, void (*work)(void *context),
                      void *context) {
    if (thread > 0) {
        if (thread < WH_MAX_THREADS) stand_by(team, thread);
        return;
    }
    team->threads = (int)wh_min(threads, WH_MAX_THREADS);
    wh_set_executor(&(wh_executor){run_loop, team, team->threads});
    work(context);
    wh_set_executor(NULL);
    post(team, 0, NULL, NULL);
}
