/* A wait spins, then yields and at last sleeps. Before that, a team's thread reads ahead. */
#include "base/wait.h"

#include <sched.h>
#include <unistd.h>

#include "base/sizes.h"

/* The spins take a few microseconds, all lost if the other thread is waiting for this very core. */
enum { SPINS = 128, YIELDS = 2000, SLEEP_MICROSECONDS = 50, LINES_AT_A_TIME = 16 };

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
    for (int64_t tries = 0; !has_reached(progress, count); tries++) {
        if (tries < SPINS) relax();
        else if (tries < SPINS + YIELDS) sched_yield();
        else usleep(SLEEP_MICROSECONDS);
    }
}

/* With loads, since a CPU drops most of a burst of prefetches. */
void wh_progress_await_reading(wh_progress *progress, int count, wh_reading *readings) {
    for (wh_reading *r = readings; r < readings + WH_READINGS; r++) {
        while (r->done < r->bytes && !has_reached(progress, count)) {
            int64_t at = r->done, end = wh_min(at + LINES_AT_A_TIME * WH_LINE, r->bytes);
            for (; at < end; at += WH_LINE) (void)*(const volatile char *)(r->start + at);
            r->done = at;
        }
    }
    wh_progress_await(progress, count);
}
