/* What the server counts, in Prometheus's text format. */
#ifndef WH_SERVER_METRICS_H
#define WH_SERVER_METRICS_H

#include <pthread.h>

#include "server/http.h"
#include "writehead/engine.h"

enum { METRICS_BUCKETS = 14, METRICS_RATE_SECONDS = 10 };

typedef enum metrics_time { METRICS_FIRST_TOKEN, METRICS_REQUEST, METRICS_TIMES } metrics_time;

typedef struct histogram {
    int64_t at_most[METRICS_BUCKETS], count;
    double sum;
} histogram;

/* What the engine's thread records for the event loop, under a lock that is never held for long. */
typedef struct engine_metrics {
    pthread_mutex_t lock;
    wh_engine_stats stats;
    histogram times[METRICS_TIMES];
    struct {
        int64_t second, tokens;
    } recent[METRICS_RATE_SECONDS]; /* a ring: the tokens generated in each of the latest seconds */
} engine_metrics;

void metrics_update(engine_metrics *m, const wh_engine *engine);

/* Records the time since `start`, which is from wh_seconds(). */
void metrics_time_since(engine_metrics *m, metrics_time which, double start);

/* On the event loop's thread. */
void metrics_write(text_output *out, engine_metrics *m, const http_server *http, int requests_held);

#endif
