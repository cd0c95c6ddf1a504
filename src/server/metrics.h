/* What the server counts, in Prometheus's text format. Any thread may make any call. */
#ifndef WH_SERVER_METRICS_H
#define WH_SERVER_METRICS_H

#include "server/problem.h"
#include "writehead/engine.h"

typedef struct metrics metrics;

wh_status metrics_create(metrics **m);
void metrics_destroy(metrics *m);

void metrics_set_engine(metrics *m, const wh_engine_stats *stats);
void metrics_set_connections(metrics *m, int connections);
void metrics_set_requests(metrics *m, int requests);
void metrics_set_memory(metrics *m, size_t used, size_t limit);

void metrics_count_reply(metrics *m, problem kind);
void metrics_count_departure(metrics *m);

typedef enum metrics_time { METRICS_FIRST_TOKEN, METRICS_REQUEST, METRICS_TIMES } metrics_time;

/* Records the time since `start`, which is from wh_seconds(). */
void metrics_time_since(metrics *m, metrics_time which, double start);

void metrics_write(metrics *m, struct evbuffer *text);

#endif
