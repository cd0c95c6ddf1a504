/* Loops in which a thread keeps to its own part for as long as it can.
 *
 * A pass is a chain of loops over the same rows. If each gives a thread the same rows, activations
 * stay in that core's caches, and a thread that goes through weights reads one unbroken stream. */
#ifndef WH_NN_SPREAD_H
#define WH_NN_SPREAD_H

#include "base/parallel.h"

typedef void wh_spread_body(void *context, int64_t index);

/* Calls body for each index below count. Each thread starts on an equal run of them, in order, and
 * then helps some others. threads is as in wh_parallel_for. */
void wh_spread(int threads, int64_t count, wh_spread_body *body, void *context);

/* The same, but each thread ends by calling `then` with the number of its own run. */
typedef void wh_spread_end(void *context, int run, int runs);
void wh_spread_then(int threads, int64_t count, wh_spread_body *body, wh_spread_end *then,
                    void *context);

static inline int64_t wh_run_start(int64_t count, int64_t run, int runs) {
    return count * run / runs;
}

/* The same for each row, on threads if rows x width floats are enough to gain by them. */
void wh_spread_rows(int64_t rows, int64_t width, int threads, wh_spread_body *body, void *context);

#endif
