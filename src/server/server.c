/* Puts the server together, and takes it down after a signal. */
#include "server/server.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "base/memory.h"
#include "base/sizes.h"
#include "server/routes.h"

enum {
    FAREWELL_SECONDS = 2, /* for clients to read that their answers were cut short */
    OWN_FILES = 32,
};

static const int stop_signals[] = {SIGTERM, SIGINT};

struct server {
    server_desc desc;
    routes routes; /* its metrics and dispatcher are the server's to destroy */
    struct event_base *base;
    budget *budget;
    http_server *http;
    struct event *signals[WH_COUNT(stop_signals)], *timer;
    enum { SERVING, DRAINING, CUTTING_SHORT } phase;
    bool loop_failed;
};

/* Each signal, and each time that runs out, hurries the end by one phase. */
static void on_stop(evutil_socket_t number, short what, void *context) {
    (void)number, (void)what;
    server *s = context;
    if (s->phase == SERVING) {
        s->phase = DRAINING;
        s->routes.stopping = true;
        http_drain(s->http);
        event_add(s->timer, &(struct timeval){.tv_sec = s->desc.drain_seconds});
    } else if (s->phase == DRAINING) {
        s->phase = CUTTING_SHORT;
        dispatcher_cut_short(s->routes.dispatcher);
        event_add(s->timer, &(struct timeval){.tv_sec = FAREWELL_SECONDS});
    } else {
        event_base_loopexit(s->base, NULL);
    }
}

static wh_status watch_signals(server *s) {
    signal(SIGPIPE, SIG_IGN);
    s->timer = evtimer_new(s->base, on_stop, s);
    bool watched = s->timer != NULL;
    for (size_t i = 0; watched && i < WH_COUNT(stop_signals); i++) {
        s->signals[i] = evsignal_new(s->base, stop_signals[i], on_stop, s);
        watched = s->signals[i] && event_add(s->signals[i], NULL) == 0;
    }
    return watched ? WH_OK : WH_FAIL(WH_NO_MEMORY, "cannot watch for signals");
}

/* As many clients may be being turned away as are being served. */
static wh_status allow_files(int connections) {
    rlim_t needed = 2 * (rlim_t)connections + OWN_FILES;
    struct rlimit files = {0};
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    if (files.rlim_max >= needed && setrlimit(RLIMIT_NOFILE, &files) == 0) return WH_OK;
    return WH_FAIL(WH_INVALID,
                   "%d connections need %llu open files, but the limit is %llu; lower "
                   "--max-connections or raise ulimit -n",
                   connections, (unsigned long long)needed, (unsigned long long)files.rlim_max);
}

static wh_status assemble(server *s) {
    const server_desc *desc = &s->desc;
    routes *r = &s->routes;
    *r = (routes){&desc->service, desc->access, .started = time(NULL)};
    WH_TRY(allow_files(desc->limits.connections));
    WH_TRY(metrics_create(&r->metrics));
    s->base = event_base_new();
    if (!s->base) return WH_FAIL(WH_NO_MEMORY, "cannot start the event loop");
    WH_TRY(watch_signals(s));
    WH_TRY(budget_create(desc->memory_bytes, s->base, r->metrics, &s->budget));
    WH_TRY(dispatcher_create(r->service, s->base, r->metrics, s->budget, desc->max_queue,
                             &r->dispatcher));
    http_desc http = {s->base, desc->limits, &r->access, r->metrics, s->budget, routes_handle, r};
    WH_TRY(http_create(&http, &s->http));
    return http_listen(s->http, desc->socket);
}

wh_status server_create(const server_desc *desc, server **created) {
    server *s = wh_calloc(1, sizeof *s, "the server");
    if (!s) return WH_NO_MEMORY;
    s->desc = *desc;
    wh_status status = assemble(s);
    if (status == WH_OK) *created = s;
    else server_destroy(s);
    return status;
}

void server_destroy(server *s) {
    if (!s) return;
    http_destroy(s->http);
    dispatcher_destroy(s->routes.dispatcher);
    budget_destroy(s->budget);
    for (size_t i = 0; i < WH_COUNT(stop_signals); i++)
        if (s->signals[i]) event_free(s->signals[i]);
    if (s->timer) event_free(s->timer);
    if (s->base) event_base_free(s->base);
    metrics_destroy(s->routes.metrics);
    free(s);
}

static void *run_event_loop(void *context) {
    server *s = context;
    s->loop_failed = event_base_dispatch(s->base) < 0;
    dispatcher_stop(s->routes.dispatcher);
    return NULL;
}

wh_status server_run(server *s) {
    pthread_t loop;
    int error = pthread_create(&loop, NULL, run_event_loop, s);
    if (error) return WH_FAIL(WH_NO_MEMORY, "cannot start a thread: %s", strerror(error));
    dispatcher_work(s->routes.dispatcher);
    pthread_join(loop, NULL);
    return s->loop_failed ? WH_FAIL(WH_IO, "the event loop failed") : WH_OK;
}
