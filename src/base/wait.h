/* One thread's short wait for another. */
#ifndef WH_BASE_WAIT_H
#define WH_BASE_WAIT_H

#include <stdatomic.h>
#include <stdint.h>

/* A count that only rises, by which one call of a loop's body waits for a call with a lower index.
 * What was written before it was set can be read after the wait. */
typedef atomic_int wh_progress;

static inline void wh_progress_set(wh_progress *progress, int count) {
    atomic_store_explicit(progress, count, memory_order_release);
}

void wh_progress_await(wh_progress *progress, int count);

/* Names what this thread will read next, for it to prefetch whenever it has to wait. The memory is
 * never dereferenced, so it may be freed meanwhile. */
void wh_prefetch_when_waiting(const char *start, int64_t bytes);

#endif
