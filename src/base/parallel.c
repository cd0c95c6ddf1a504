/* The only file that uses OpenMP. */
#include "base/parallel.h"

#include <omp.h>
#include <pthread.h>
#include <sched.h>

#include "base/cgroup.h"
#include "base/clock.h"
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

/* When other programs keep the cores busy, an OpenMP loop waits a whole time slice for any thread
 * that is not running, and a model's short loops become a hundred times slower than on one thread.
 * So a caller whose loops keep stalling runs them alone for a while, and for longer each time. */
typedef struct stalls {
    int64_t alone_until;
    int in_a_row;
} stalls;

static _Thread_local stalls stalled;

/* lost is the time by which a loop was slower than one thread would have been. */
static void note_loss(int64_t start, int64_t end, int64_t lost) {
    enum { STALL = 500000, LONGEST_STALL = 20000000, SOON = 4, MOST_DOUBLINGS = 6 };
    if (lost < STALL) return;
    lost = wh_min(lost, LONGEST_STALL);
    bool again = start - stalled.alone_until < SOON * lost;
    stalled.in_a_row = again ? (int)wh_min(stalled.in_a_row + 1, MOST_DOUBLINGS) : 0;
    stalled.alone_until = end + (lost << stalled.in_a_row) - lost;
}

void wh_parallel_for(int threads, int64_t count, wh_loop_body *body, void *context) {
    bool alone = threads <= 1 || count <= 1;
    int64_t start = alone ? 0 : wh_nanoseconds(), own_work = 0;
    if (alone || start < stalled.alone_until) {
        for (int64_t index = 0; index < count; index++) body(context, index, 0);
        return;
    }
    _Alignas(WH_LINE) atomic_llong taken = 0;
#pragma omp parallel num_threads(threads)
    {
        int worker = omp_get_thread_num(), team = omp_get_num_threads();
        int64_t begun = worker == 0 ? wh_nanoseconds() : 0;
        for (int64_t index = worker; index < count;) {
            body(context, index, worker);
            if (count <= team) break;
            index = team + atomic_fetch_add_explicit(&taken, 1, memory_order_relaxed);
        }
        if (worker == 0) own_work = wh_nanoseconds() - begun;
    }
    int64_t end = wh_nanoseconds();
    note_loss(start, end, end - start - own_work * wh_min(threads, count));
}

void wh_progress_await(wh_progress *progress, int count) {
    while (atomic_load_explicit(progress, memory_order_acquire) < count) sched_yield();
}
