/* Owns the jobs, the threads that work on them and the queue's limit. */
#include "server/dispatcher.h"

#include <stdlib.h>
#include <sys/eventfd.h>

#include "base/memory.h"
#include "server/reader.h"

/* Longer bodies have a reader of their own, so that no short request waits behind one. */
enum { SHORT_BODY_BYTES = 64 << 10 };

/* A job, with what only the event loop knows of it. */
typedef struct exchange {
    job job; /* first, so that a job's address is its exchange's */
    dispatcher *dispatcher;
    http_connection *connection; /* NULL once the client has gone */
    LIST_ENTRY(exchange) link;
} exchange;

struct dispatcher {
    LIST_HEAD(, exchange) exchanges;
    int held, max_held;

    reader short_reader, long_reader;
    stepper stepper;
    mailbox mailbox;
    struct event *bell;
    struct evbuffer *output; /* of the job that is being delivered */
};

static void count_held(dispatcher *d, int change) {
    d->held += change;
    metrics_set_requests(d->stepper.metrics, d->held);
}

static void close_exchange(exchange *e) {
    LIST_REMOVE(e, link);
    count_held(e->dispatcher, -1);
    job_close(&e->job);
    free(e);
}

/* ---- From the client ---- */

static void on_client(void *context, http_client_state state) {
    exchange *e = context;
    if (state == HTTP_CLIENT_GONE) {
        e->connection = NULL;
        e->job.abandoned = true;
    } else {
        e->job.paused = state == HTTP_CLIENT_BEHIND;
    }
    job_queue_wake(&e->dispatcher->stepper.queue);
}

void dispatcher_accept(dispatcher *d, http_connection *connection, bool chat,
                       struct evbuffer *body) {
    if (d->held >= d->max_held) {
        wh_set_error("the queue is full, with %d requests running or waiting; try again shortly",
                     d->held);
        http_refuse(connection, PROBLEM_QUEUE);
        return;
    }
    bool is_short = evbuffer_get_length(body) <= SHORT_BODY_BYTES;
    exchange *e = wh_calloc(1, sizeof *e, "the request");
    if (!e || job_open(&e->job, chat, body) != WH_OK) {
        if (e) job_close(&e->job);
        free(e);
        http_refuse(connection, PROBLEM_INTERNAL);
        return;
    }
    e->dispatcher = d;
    e->connection = connection;
    LIST_INSERT_HEAD(&d->exchanges, e, link);
    count_held(d, 1);
    http_watch(connection, on_client, e);
    job_queue_put(is_short ? &d->short_reader.queue : &d->long_reader.queue, &e->job);
}

/* ---- To the client ---- */

static void deliver(http_connection *connection, job_progress progress, struct evbuffer *output) {
    if (!progress.streaming) {
        http_reply(connection, progress.problem, "application/json", output);
        return;
    }
    http_stream(connection, output);
    if (progress.ended) http_end_stream(connection, progress.problem);
}

static void on_bell(evutil_socket_t bell, short what, void *context) {
    (void)what;
    dispatcher *d = context;
    eventfd_t rings;
    eventfd_read(bell, &rings);
    job_progress progress;
    for (exchange *e; (e = (exchange *)mailbox_take(&d->mailbox, d->output, &progress));) {
        if (e->connection) deliver(e->connection, progress, d->output);
        evbuffer_drain(d->output, evbuffer_get_length(d->output));
        if (progress.ended) close_exchange(e);
    }
}

/* ---- The threads ---- */

static wh_status start(dispatcher *d, struct event_base *base) {
    job_queue_open(&d->stepper.queue);
    WH_TRY(mailbox_open(&d->mailbox));
    d->output = evbuffer_new();
    d->bell = event_new(base, d->mailbox.bell, EV_READ | EV_PERSIST, on_bell, d);
    if (!d->output || !d->bell || event_add(d->bell, NULL) != 0)
        return WH_FAIL(WH_NO_MEMORY, "out of memory for the server");
    WH_TRY(reader_start(&d->short_reader, &d->stepper));
    return reader_start(&d->long_reader, &d->stepper);
}

wh_status dispatcher_create(const service *s, struct event_base *base, metrics *m, int max_queue,
                            dispatcher **created) {
    dispatcher *d = wh_calloc(1, sizeof *d, "the server");
    if (!d) return WH_NO_MEMORY;
    d->max_held = wh_engine_get_info(s->engine)->max_running + max_queue;
    d->stepper.service = s;
    d->stepper.metrics = m;
    d->stepper.mailbox = &d->mailbox;
    wh_status status = start(d, base);
    if (status == WH_OK) *created = d;
    else dispatcher_destroy(d);
    return status;
}

void dispatcher_destroy(dispatcher *d) {
    if (!d) return;
    reader_stop(&d->short_reader);
    reader_stop(&d->long_reader);
    for (exchange *e = LIST_FIRST(&d->exchanges), *next; e; e = next) {
        next = LIST_NEXT(e, link);
        close_exchange(e);
    }
    if (d->bell) event_free(d->bell);
    if (d->output) evbuffer_free(d->output);
    mailbox_free(&d->mailbox);
    job_queue_free(&d->stepper.queue);
    free(d);
}

void dispatcher_work(dispatcher *d) { stepper_run(&d->stepper); }

void dispatcher_stop(dispatcher *d) { job_queue_close(&d->stepper.queue); }

void dispatcher_cut_short(dispatcher *d) {
    d->stepper.cut_short = true;
    job_queue_wake(&d->stepper.queue);
}
