/* Times the kernels' bare read and multiply loops. A limit is the best of several rounds. */
#include <math.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/parallel.h"
#include "benchmark/benchmark.h"
#include "kernels/kernels.h"

typedef struct probe {
    const wh_kernels *kernels;
    wh_type operand_type;
    wh_use use;
    char *data;
    int64_t share_bytes, passes;
    double amounts[WH_MAX_THREADS];
} probe;

static double best_rate(probe *p, int threads, wh_loop_body *body) {
    enum { ROUNDS = 8 };
    double best = 0;
    for (int round = 0; round < ROUNDS; round++) {
        double start = wh_seconds();
        wh_parallel_for(threads, threads, body, p);
        best = fmax(best, p->amounts[0] * threads / (wh_seconds() - start));
    }
    return best;
}

static void fill_share(void *context, int64_t share, int worker) {
    (void)worker;
    probe *p = context;
    memset(p->data + share * p->share_bytes, 1, p->share_bytes);
}

static void read_share(void *context, int64_t share, int worker) {
    (void)worker;
    probe *p = context;
    float sink;
    for (int64_t pass = 0; pass < p->passes; pass++)
        p->kernels->only_read(
            (wh_byte_range){p->data + share * p->share_bytes, p->share_bytes, false}, &sink);
    p->amounts[share] = (double)(p->passes * p->share_bytes);
}

static void multiply_share(void *context, int64_t share, int worker) {
    (void)worker;
    enum { ROUNDS = 1 << 20 };
    probe *p = context;
    float sink = 0.7071f;
    p->amounts[share] = p->kernels->only_multiply(p->operand_type, p->use, ROUNDS, &sink);
}

wh_status floor_bandwidth(size_t bytes, int threads, double *rate) {
    enum { MIN_ROUND_BYTES = 64 << 20 };
    probe p = {0};
    WH_TRY(wh_get_kernels(&p.kernels));
    WH_TRY(wh_resolve_threads(threads, &threads));
    p.share_bytes = wh_round_up((int64_t)bytes / threads + 1, WH_LINE);
    p.passes = wh_ceil_div(MIN_ROUND_BYTES, p.share_bytes * threads);
    p.data = wh_map(p.share_bytes * threads, "measuring the bandwidth");
    if (!p.data) return WH_NO_MEMORY;
    wh_parallel_for(threads, threads, fill_share, &p);
    *rate = best_rate(&p, threads, read_share);
    wh_unmap(p.data, p.share_bytes * threads);
    return WH_OK;
}

wh_status floor_arithmetic(wh_type type, wh_use use, int threads, double *rate) {
    probe p = {.use = use};
    WH_TRY(wh_get_kernels(&p.kernels));
    WH_TRY(wh_resolve_threads(threads, &threads));
    p.operand_type = wh_operand_type(p.kernels, type);
    *rate = best_rate(&p, threads, multiply_share);
    return WH_OK;
}
