/* An OpenAI-compatible HTTP server over one engine.
 *
 * Three kinds of thread share the work, and none waits for another. The event loop moves bytes
 * and writes the JSON (http, routes, dispatcher, delivery, answer). Readers parse and tokenize
 * (reader, request, prompt). The stepper runs the engine. job.h is what passes between them. */
#ifndef WH_SERVER_SERVER_H
#define WH_SERVER_SERVER_H

#include "server/access.h"
#include "server/http.h"
#include "server/service.h"

typedef struct server server;

typedef struct server_desc {
    service service;
    int socket; /* from listener_bind; it stays the caller's */
    access_rule access;
    http_limits limits;
    size_t memory_bytes; /* the budget's limit */
    int max_queue;       /* requests held beyond those that the engine can run at once */
    int drain_seconds;   /* for the answers in progress, after SIGTERM or SIGINT */
} server_desc;

/* Starts listening. It takes over SIGTERM, SIGINT and SIGPIPE, and raises the limit on open files.
 */
wh_status server_create(const server_desc *desc, server **s);
void server_destroy(server *s);

/* Serves until a signal has come and the answers have drained. Call it on the thread that loaded
 * the model: a second OpenMP team would make libgomp count more threads than cores, and then sleep
 * at every barrier. */
wh_status server_run(server *s);

#endif
