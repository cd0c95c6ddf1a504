/* ggml's threads as a wh_executor, while they are all inside one node of a graph. */
#ifndef WH_GGML_TEAM_H
#define WH_GGML_TEAM_H

#include "base/parallel.h"
#include "base/sizes.h"

/* Thread 0 posts loops, and thread i runs task i of each. Zero it before each graph. */
typedef struct wh_ggml_team {
    _Alignas(WH_LINE) wh_progress posted; /* loops, the empty one that ends each node included */
    wh_executor_task *task;               /* of the latest loop; NULL ends the node */
    void *argument;
    int count;
    _Alignas(WH_LINE) wh_progress finished; /* threads, other than 0, in the latest loop */
    _Alignas(WH_LINE) int threads;
    int seen[WH_MAX_THREADS]; /* the loops that had been posted when each thread left a node */
} wh_ggml_team;

/* Every thread of a node calls this, with a barrier between nodes. Thread 0 runs work(context),
 * whose calls of libwritehead use all the threads. */
void wh_ggml_team_run(wh_ggml_team *team, int thread, int threads, void (*work)(void *context),
                      void *context);

#endif
