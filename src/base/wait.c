/* A wait prefetches, then spins, then yields and at last sleeps. */
#include "base/wait.h"

#include <sched.h>
#include <unistd.h>

#include "base/sizes.h"

/* The spins take a few microseconds, all lost if the other thread is waiting for this very core. */
enum { SPINS = 128, YIELDS = 2000, SLEEP_MICROSECONDS = 50, LINES_AT_A_TIME = 16 };

typedef struct wanted {
    const char *next;
    int64_t bytes;
} wanted;

static _Thread_local wanted upcoming;

void wh_prefetch_when_waiting(const char *start, int64_t bytes) {
    upcoming = (wanted){start, bytes};
}

static bool has_reached(wh_progress *progress, int count) {
    return atomic_load_explicit(progress, memory_order_acquire) >= count;
}

/* Leaves the core to its other hardware thread for a moment. */
static void relax(void) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

void wh_progress_await(wh_progress *progress, int count) {
    wanted w = upcoming;
    for (; w.bytes > 0 && !has_reached(progress, count); w.bytes -= LINES_AT_A_TIME * WH_LINE)
        for (int line = 0; line < LINES_AT_A_TIME; line++, w.next += WH_LINE)
            __builtin_prefetch(w.next, 0, 2);
    upcoming = w;
    for (int64_t tries = 0; !has_reached(progress, count); tries++) {
        if (tries < SPINS) relax();
        else if (tries < SPINS + YIELDS) sched_yield();
        else usleep(SLEEP_MICROSECONDS);
    }
}
