/* Running a loop on threads. */
#ifndef WH_BASE_PARALLEL_H
#define WH_BASE_PARALLEL_H

#include "base/error.h"
#include "base/wait.h"

/* worker is below the loop's thread count, and no two calls run at once with the same one. */
typedef void wh_loop_body(void *context, int64_t index, int worker);

/* Calls body for each index below count; a free thread takes the lowest index left.
 * Pass either 1 or the caller's whole thread count: the OpenMP runtime ends and starts threads
 * whenever a team's size changes. */
WH_PRIVATE_API void wh_parallel_for(int threads, int64_t count, wh_loop_body *body, void *context);

/* Calls work on this thread, while the others stand by for the loops that it runs on `threads`.
 * Such a loop starts several times sooner, which counts where each takes microseconds. */
WH_PRIVATE_API void wh_with_team(int threads, void (*work)(void *context), void *context);

/* In a team, names the memory that this thread will need next and after that, for it to read
 * whenever it has to wait. It must stay readable until the team ends. */
void wh_read_while_waiting(wh_reading next, wh_reading after);

/* Checks a descriptor's thread count, and replaces 0 by the default. */
WH_PRIVATE_API wh_status wh_resolve_threads(int requested, int *threads);

#endif
