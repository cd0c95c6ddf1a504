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

/* Memory that is worth bringing into the CPU's cache. */
typedef struct wh_reading {
    const char *start;
    int64_t bytes, done;
} wh_reading;

enum { WH_READINGS = 2 };

/* Waits too, and meanwhile goes on with readings[WH_READINGS], in order. */
void wh_progress_await_reading(wh_progress *progress, int count, wh_reading *readings);

#endif
