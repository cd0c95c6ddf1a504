/* Running a loop on threads. */
#ifndef WH_BASE_PARALLEL_H
#define WH_BASE_PARALLEL_H

#include <stdatomic.h>

#include "base/error.h"

/* worker is below the loop's thread count, and no two calls run at once with the same one. */
typedef void wh_loop_body(void *context, int64_t index, int worker);

/* Calls body for each index below count; a free thread takes the lowest index left.
 * Pass either 1 or the caller's whole thread count: the OpenMP runtime ends and starts threads
 * whenever a team's size changes. */
WH_PRIVATE_API void wh_parallel_for(int threads, int64_t count, wh_loop_body *body, void *context);

/* A count that only rises, by which one call of a loop's body waits for a call with a lower index.
 * What was written before it was set can be read after the wait. */
typedef atomic_int wh_progress;

static inline void wh_progress_set(wh_progress *progress, int count) {
    atomic_store_explicit(progress, count, memory_order_release);
}

void wh_progress_await(wh_progress *progress, int count);

/* Checks a descriptor's thread count, and replaces 0 by the default. */
WH_PRIVATE_API wh_status wh_resolve_threads(int requested, int *threads);

#endif
