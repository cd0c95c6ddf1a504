/* Owns the jobs, the threads that work on them and the queue's limit. */
#include "server/dispatcher.h"

#include <stdlib.h>
#include <sys/eventfd.h>

#include "base/memory.h"
#include "server/delivery.h"
#include "server/reader.h"
#include "server/stepper.h"

/* Longer bodies have a reader of their own, so that no short request waits behind one. */
enum { SHORT_BODY_BYTES = 64 << 10 };

/* A job, with what only the event loop knows of it. It lives until the job has ended and the
 * delivery is over. */
typedef struct exchange {
    job job; /* first, so that a job's address is its exchange's */
    dispatcher *dispatcher;
    reader *reader;
    job_progress progress; /* the latest that was posted */
    delivery delivery;
    LIST_ENTRY(exchange) link;
} exchange;

struct dispatcher {
    LIST_HEAD(, exchange) exchanges;
    int held, max_held; /* jobs that have not ended */
    budget *budget;

    reader short_reader, long_reader;
    stepper stepper;
    mailbox mailbox;
    struct event *bell;
    struct evbuffer *events; /* of the job that was last taken from the mailbox */
};

static void count_held(dispatcher *d, int change) {
    d->held += change;
    metrics_set_requests(d->stepper.metrics, d->held);
}

static void close_exchange(exchange *e) {
    LIST_REMOVE(e, link);
    delivery_close(&e->delivery);
    claim_close(&e->delivery.claim);
    job_close(&e->job);
    free(e);
}

static void note_end(exchange *e) {
    e->progress.stage = JOB_ENDED;
    count_held(e->dispatcher, -1);
}

/* Once the delivery is over, calls the job back from whoever has it. It may free the exchange. */
static void settle(exchange *e) {
    if (e->delivery.connection) return;
    job_stage stage = e->progress.stage;
    if (stage == JOB_READ || (stage == JOB_NEW && job_queue_remove(&e->reader->queue, &e->job)))
        note_end(e);
    if (e->progress.stage == JOB_ENDED) {
        close_exchange(e);
    } else {
        e->job.abandoned = true;
        job_queue_wake(&e->dispatcher->stepper.queue);
    }
}

static void set_paused(exchange *e, bool paused) {
    if (atomic_exchange(&e->job.paused, paused) != paused)
        job_queue_wake(&e->dispatcher->stepper.queue);
}

/* A job's error comes after all that it had made before. */
static void deliver(exchange *e) {
    delivery *to = &e->delivery;
    bool has_answer = to->answer && (to->started || !e->progress.problem);
    if (has_answer && !delivery_advance(to)) return;
    set_paused(e, false);
    if (!to->connection || !e->progress.problem) return;
    wh_set_error("%s", e->job.error);
    delivery_fail(to, e->progress.problem);
}

/* ---- From the client ---- */

static void on_client(void *context, http_client_state state) {
    exchange *e = context;
    if (state == HTTP_CLIENT_GONE) delivery_close(&e->delivery);
    else if (e->delivery.started) deliver(e);
    settle(e);
}

static void on_evicted(void *context) {
    exchange *e = context;
    delivery_fail(&e->delivery, PROBLEM_MEMORY);
    settle(e);
}

void dispatcher_accept(dispatcher *d, http_connection *connection, bool chat, wh_list *body) {
    if (d->held >= d->max_held) {
        wh_set_error("the queue is full, with %d requests running or waiting; try again shortly",
                     d->held);
        http_refuse(connection, PROBLEM_QUEUE, "");
        return;
    }
    exchange *e = wh_calloc(1, sizeof *e, "the request");
    if (!e || job_open(&e->job, chat, body) != WH_OK) {
        if (e) job_close(&e->job);
        free(e);
        http_refuse(connection, PROBLEM_MEMORY, "");
        return;
    }
    e->dispatcher = d;
    e->reader = e->job.body.bytes <= SHORT_BODY_BYTES ? &d->short_reader : &d->long_reader;
    e->delivery = (delivery){connection, {on_evicted, e}};
    claim_open(&e->delivery.claim, d->budget);
    claim_set(&e->delivery.claim, e->job.body.capacity); /* the connection's, until now */
    LIST_INSERT_HEAD(&d->exchanges, e, link);
    count_held(d, 1);
    http_watch(connection, on_client, e);
    job_queue_put(&e->reader->queue, &e->job);
}

/* ---- From the working threads ---- */

static void start_answer(exchange *e) {
    stepper *s = &e->dispatcher->stepper;
    if (delivery_open(&e->delivery, &e->job.request, s->service) != WH_OK) {
        delivery_fail(&e->delivery, PROBLEM_MEMORY);
        return;
    }
    e->progress.stage = JOB_RUNNING;
    job_queue_put(&s->queue, &e->job);
}

/* An answer pauses if its client has not taken one step's output by the end of the next. */
static void take_events(exchange *e, struct evbuffer *events) {
    delivery *to = &e->delivery;
    if (to->events) evbuffer_add_buffer(to->events, events);
    if (http_is_behind(to->connection)) set_paused(e, true);
    deliver(e);
}

static void on_bell(evutil_socket_t bell, short what, void *context) {
    (void)what;
    dispatcher *d = context;
    eventfd_t rings;
    eventfd_read(bell, &rings);
    job_progress progress;
    for (exchange *e; (e = (exchange *)mailbox_take(&d->mailbox, d->events, &progress));) {
        e->progress = progress;
        if (progress.stage == JOB_ENDED) note_end(e);
        if (e->delivery.connection && progress.stage == JOB_READ) start_answer(e);
        else if (e->delivery.connection) take_events(e, d->events);
        evbuffer_drain(d->events, evbuffer_get_length(d->events));
        settle(e);
    }
}

/* ---- The threads ---- */

static wh_status start(dispatcher *d, struct event_base *base) {
    job_queue_open(&d->stepper.queue);
    WH_TRY(mailbox_open(&d->mailbox));
    d->events = evbuffer_new();
    d->bell = event_new(base, d->mailbox.bell, EV_READ | EV_PERSIST, on_bell, d);
    if (!d->events || !d->bell || event_add(d->bell, NULL) != 0)
        return WH_FAIL(WH_NO_MEMORY, "out of memory for the server");
    reader_watch_json();
    WH_TRY(reader_start(&d->short_reader));
    return reader_start(&d->long_reader);
}

wh_status dispatcher_create(const service *s, struct event_base *base, metrics *m, budget *b,
                            int max_queue, dispatcher **created) {
    dispatcher *d = wh_calloc(1, sizeof *d, "the server");
    if (!d) return WH_NO_MEMORY;
    d->max_held = wh_engine_get_info(s->engine)->max_running + max_queue;
    d->budget = b;
    d->short_reader = d->long_reader = (reader){s, &d->mailbox, budget_limit(b) / 2};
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
    if (d->events) evbuffer_free(d->events);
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
