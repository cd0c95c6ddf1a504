/* The only file that uses OpenMP. */
#include "base/parallel.h"

#include <omp.h>
#include <pthread.h>
#include <stdatomic.h>

#include "base/cgroup.h"
#include "base/sizes.h"

/* A forked child inherits libgomp's record of its workers but not the workers, and would wait for
 * them for ever. Ending them first lets parent and child each start their own. */
static void end_workers(void) { omp_pause_resource_all(omp_pause_soft); }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(end_workers, NULL, NULL);
}

static int cpu_allowance;

static void find_cpu_allowance(void) {
    cpu_allowance = (int)wh_min(wh_min(omp_get_num_procs(), wh_cgroup_cpus("")), WH_MAX_THREADS);
}

int wh_default_threads(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_cpu_allowance);
    return (int)wh_min(cpu_allowance, omp_get_max_threads());
}

wh_status wh_resolve_threads(int requested, int *threads) {
    WH_TRY(wh_check_range("threads", requested, 0, WH_MAX_THREADS));
    *threads = requested ? requested : wh_default_threads();
    return WH_OK;
}

void wh_parallel_for(int threads, int64_t count, wh_loop_body *body, void *context) {
    if (threads <= 1 || count <= 1) {
        for (int64_t index = 0; index < count; index++) body(context, index, 0);
        return;
    }
    _Alignas(WH_LINE) atomic_llong taken = 0;
#pragma omp parallel num_threads(threads)
    {
        int worker = omp_get_thread_num(), team = omp_get_num_threads();
        for (int64_t index = worker; index < count;) {
            body(context, index, worker);
            if (count <= team) break;
            index = team + atomic_fetch_add_explicit(&taken, 1, memory_order_relaxed);
        }
    }
}

enum { TASK_FLOATS = 16384 };

typedef struct row_loop {
    int64_t rows, task_rows;
    wh_row_body *body;
    void *context;
} row_loop;

static void run_rows(void *context, int64_t index, int worker) {
    (void)worker;
    const row_loop *loop = context;
    int64_t end = wh_min(loop->rows, (index + 1) * loop->task_rows);
    for (int64_t row = index * loop->task_rows; row < end; row++) loop->body(loop->context, row);
}

void wh_for_rows(int64_t rows, int64_t width, int threads, wh_row_body *body, void *context) {
    row_loop loop = {rows, wh_ceil_div(TASK_FLOATS, width), body, context};
    wh_parallel_for(threads, wh_ceil_div(rows, loop.task_rows), run_rows, &loop);
}
