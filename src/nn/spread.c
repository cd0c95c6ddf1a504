/* Runs of a loop, each with a counter that any thread may take from. */
#include "nn/spread.h"

#include <stdatomic.h>

#include "base/sizes.h"

enum { MAX_RUNS = 256, TAKEN_FLOATS = 4096, SHARES = 3 };

typedef struct run {
    _Alignas(WH_LINE) atomic_llong next;
} run;

typedef struct loop {
    int64_t count, taken; /* in all, and the fewest at a time */
    wh_spread_body *body;
    void *context;
    wh_spread_end *then;
    int run_count;
    run *runs;
} loop;

static int64_t start_of(const loop *l, int64_t index) {
    return wh_run_start(l->count, index, l->run_count);
}

/* A run's first part is its owner's, who starts on it while the counter is being fetched. */
static int64_t first_end(const loop *l, int64_t index) {
    int64_t start = start_of(l, index);
    return start + (start_of(l, index + 1) - start) / SHARES;
}

/* Taking from a counter waits for all of a thread's stores, so it takes a share of what is left. */
static void finish_run(const loop *l, int64_t index) {
    atomic_llong *next = &l->runs[index].next;
    int64_t end = start_of(l, index + 1);
    for (int64_t left; (left = end - atomic_load_explicit(next, memory_order_relaxed)) > 0;) {
        int64_t taken = wh_max(l->taken, left / SHARES);
        int64_t first = atomic_fetch_add_explicit(next, taken, memory_order_relaxed);
        for (int64_t i = first; i < end && i < first + taken; i++) l->body(l->context, i);
    }
}

static void work(void *context, int64_t own, int worker) {
    (void)worker;
    const loop *l = context;
    __builtin_prefetch(&l->runs[own], 1);
    for (int64_t i = start_of(l, own), end = first_end(l, own); i < end; i++)
        l->body(l->context, i);
    /* Looking at every other counter would take longer than a small loop on many threads. */
    for (int distance = 0; distance < l->run_count; distance = distance ? 2 * distance : 1)
        finish_run(l, (own + distance) % l->run_count);
    if (l->then) l->then(l->context, (int)own, l->run_count);
}

static void spread(loop l, int threads) {
    run runs[MAX_RUNS];
    l.runs = runs;
    l.run_count = (int)wh_min(wh_min(threads, MAX_RUNS), wh_ceil_div(l.count, l.taken));
    for (int i = 0; i < l.run_count; i++) atomic_init(&runs[i].next, first_end(&l, i));
    wh_parallel_for(threads, l.run_count, work, &l);
}

void wh_spread(int threads, int64_t count, wh_spread_body *body, void *context) {
    wh_spread_then(threads, count, body, NULL, context);
}

void wh_spread_then(int threads, int64_t count, wh_spread_body *body, wh_spread_end *then,
                    void *context) {
    spread((loop){count, 1, body, context, .then = then}, threads);
}

void wh_spread_rows(int64_t rows, int64_t width, int threads, wh_spread_body *body, void *context) {
    spread((loop){rows, wh_ceil_div(TAKEN_FLOATS, width), body, .context = context}, threads);
}
