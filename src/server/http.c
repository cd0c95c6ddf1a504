/* Adds to evhttp what libevent 2.1 lacks: a limit on connections, a deadline for a whole request,
 * a refusal before the body's end, word of a client that leaves before its reply starts, and JSON
 * for its own errors. */
#include "server/http.h"

#include <errno.h>
#include <event2/bufferevent.h>
#include <event2/http_struct.h>
#include <event2/listener.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "base/clock.h"
#include "base/memory.h"

enum {
    HEADER_BYTES = 32 << 10,
    STRANGER_BYTES = 2 * HEADER_BYTES, /* of a request, from a client that has shown no key */
    BEHIND_BYTES = 64 << 10,
    LINGER_SECONDS = 5, /* for a client that was turned away to read why */
    EVICT_SECONDS = 1,  /* a connection that is idle for longer gives way to a new one */
};

typedef enum phase { NEW, WAITING, REPLYING, TURNED_AWAY, PHASES } phase;

struct http_connection {
    http_server *http;
    struct bufferevent *socket;
    struct evhttp_connection *evhttp; /* NULL while NEW */
    phase phase;
    double since; /* when the phase began */
    TAILQ_ENTRY(http_connection) link;
    /* evhttp's callbacks cannot close or rewrite a connection, so they wake `review`, which runs
     * before the loop next polls. */
    struct event *review, *deadline;

    bool stranger;         /* the server has a key, and this client has never sent it */
    size_t stranger_bytes; /* what it has sent in this phase */

    struct evhttp_request *request; /* from the handler's call until the reply is complete */
    bool streaming, behind;
    http_watcher *watcher;
    void *watcher_context;
};

struct http_server {
    http_desc desc;
    struct evhttp *evhttp;
    struct evhttp_bound_socket *listener;
    TAILQ_HEAD(, http_connection) in_phase[PHASES]; /* the oldest first */
    int counts[PHASES];
    bool draining;
};

/* ---- Phases ---- */

static void note_counts(http_server *http) {
    metrics_set_connections(http->desc.metrics, http->counts[WAITING] + http->counts[REPLYING]);
    if (http->draining && !http->counts[REPLYING]) event_base_loopexit(http->desc.base, NULL);
}

static void unlist(http_connection *c) {
    TAILQ_REMOVE(&c->http->in_phase[c->phase], c, link);
    c->http->counts[c->phase]--;
}

static void list(http_connection *c) {
    TAILQ_INSERT_TAIL(&c->http->in_phase[c->phase], c, link);
    c->http->counts[c->phase]++;
}

static void enter(http_connection *c, phase next) {
    unlist(c);
    c->phase = next;
    c->since = wh_seconds();
    c->stranger_bytes = 0;
    list(c);
    int seconds = next == WAITING ? c->http->desc.limits.idle_seconds : LINGER_SECONDS;
    if (next == REPLYING) event_del(c->deadline);
    else event_add(c->deadline, &(struct timeval){.tv_sec = seconds});
    note_counts(c->http);
}

/* ---- Closing ---- */

static void free_connection(http_connection *c) {
    unlist(c);
    note_counts(c->http);
    if (c->review) event_free(c->review);
    if (c->deadline) event_free(c->deadline);
    free(c);
}

static bool is_flooded(const http_connection *c) {
    size_t unparsed = evbuffer_get_length(bufferevent_get_input(c->socket));
    size_t most = c->http->desc.limits.body_bytes + HEADER_BYTES;
    return unparsed > (c->stranger && c->phase == REPLYING ? STRANGER_BYTES : most);
}

static bool is_overdue_with_key(const http_connection *c) {
    return c->stranger && c->phase == WAITING && c->stranger_bytes > STRANGER_BYTES;
}

/* evhttp shows no header until it has the whole body. But it leaves a line in the input until that
 * is complete, and we see the input first. */
static void look_for_key(http_connection *c, struct evbuffer *input, size_t added) {
    c->stranger_bytes += added;
    size_t length = evbuffer_get_length(input);
    const char *text = (char *)evbuffer_pullup(input, -1);
    if (!text || added > length || !memchr(text + length - added, '\n', added)) return;
    const char *before = memrchr(text, '\n', length - added); /* earlier lines have been seen */
    wh_span lines = wh_span_slice((wh_span){text, length}, before ? before - text : 0, length);
    c->stranger = !access_sees_key(c->http->desc.access, lines);
}

static void on_buffer_change(struct evbuffer *buffer, const struct evbuffer_cb_info *change,
                             void *context) {
    http_connection *c = context;
    if (!change->n_added) return;
    bool is_input = buffer == bufferevent_get_input(c->socket);
    if (is_input && c->stranger && c->phase != TURNED_AWAY)
        look_for_key(c, buffer, change->n_added);
    bool evhttp_replied = c->phase == WAITING && !is_input;
    if (evhttp_replied || is_flooded(c) || is_overdue_with_key(c)) event_active(c->review, 0, 0);
}

static void on_close(struct evhttp_connection *evhttp, void *context) {
    (void)evhttp;
    http_connection *c = context;
    if (c->watcher) c->watcher(c->watcher_context, HTTP_CLIENT_GONE);
    if (c->request) metrics_count_departure(c->http->desc.metrics);
    /* When the socket fails, evhttp cuts an unanswered request loose and leaves it to us. */
    if (c->request && !evhttp_request_get_connection(c->request)) evhttp_request_free(c->request);
    evbuffer_remove_cb(bufferevent_get_input(c->socket), on_buffer_change, c);
    evbuffer_remove_cb(bufferevent_get_output(c->socket), on_buffer_change, c);
    free_connection(c);
}

static void hang_up(http_connection *c) { evhttp_connection_free(c->evhttp); }

static void on_deadline(evutil_socket_t descriptor, short what, void *context) {
    (void)descriptor, (void)what;
    hang_up(context);
}

/* ---- Turning a client away ---- */

static void discard_input(struct bufferevent *socket, void *context) {
    (void)context;
    struct evbuffer *input = bufferevent_get_input(socket);
    evbuffer_drain(input, evbuffer_get_length(input));
}

static void end_output(struct bufferevent *socket, void *context) {
    (void)context;
    shutdown(bufferevent_getfd(socket), SHUT_WR);
}

static void on_last_event(struct bufferevent *socket, short what, void *context) {
    (void)socket, (void)what;
    hang_up(context);
}

/* Takes the socket from evhttp and sends wh_last_error() in place of whatever it had to say. The
 * socket stays open a while, since closing it on a client that is still sending loses the reply. */
static void turn_away(http_connection *c, problem kind) {
    bool has_room = c->http->counts[TURNED_AWAY] < c->http->desc.limits.connections;
    struct evbuffer *body = has_room ? evbuffer_new() : NULL;
    metrics_count_reply(c->http->desc.metrics, kind);
    if (!body) {
        hang_up(c);
        return;
    }
    enter(c, TURNED_AWAY);
    struct evbuffer *output = bufferevent_get_output(c->socket);
    evbuffer_unfreeze(output, true);
    evbuffer_drain(output, evbuffer_get_length(output));
    evbuffer_freeze(output, true);

    problem_write(body, kind, wh_last_error());
    const problem_info *info = problem_get_info(kind);
    evbuffer_add_printf(output,
                        "HTTP/1.1 %d %s\r\nContent-Type: application/json\r\n"
                        "Content-Length: %zu\r\nConnection: close\r\n%s\r\n",
                        info->status, info->reason, evbuffer_get_length(body),
                        kind == PROBLEM_KEY ? "WWW-Authenticate: Bearer\r\n" : "");
    evbuffer_add_buffer(output, body);
    evbuffer_free(body);
    discard_input(c->socket, NULL);
    bufferevent_setcb(c->socket, discard_input, end_output, on_last_event, c);
    bufferevent_enable(c->socket, EV_READ | EV_WRITE);
}

/* evhttp answers what it cannot parse by itself, in HTML. */
static void reword_error(http_connection *c) {
    const char line[] = "HTTP/1.1 200";
    const char *start = (char *)evbuffer_pullup(bufferevent_get_output(c->socket), sizeof line);
    const char *status = start ? start + strcspn(line, "2") : NULL;
    if (!status || status[0] == '1') return;
    if (strncmp(status, "413", 3) == 0) {
        wh_set_error("the body is over this server's limit of %zu bytes (--max-body), or its "
                     "chunks are malformed",
                     c->http->desc.limits.body_bytes);
        turn_away(c, PROBLEM_BODY_SIZE);
    } else {
        wh_set_error("the request is not valid HTTP/1.1, or its headers are over %d bytes",
                     HEADER_BYTES);
        turn_away(c, PROBLEM_INVALID);
    }
}

/* ---- Accepting ---- */

static bool make_room(http_server *http) {
    if (http->counts[WAITING] + http->counts[REPLYING] < http->desc.limits.connections) return true;
    http_connection *idlest = TAILQ_FIRST(&http->in_phase[WAITING]);
    if (!idlest || wh_seconds() - idlest->since < EVICT_SECONDS) return false;
    hang_up(idlest);
    return true;
}

/* evhttp announces no connection. It asks for a socket, though, and makes the connection the
 * argument of that socket's callbacks. */
static void adopt(http_connection *c) {
    const http_limits *limits = &c->http->desc.limits;
    void *evhttp;
    bufferevent_getcb(c->socket, NULL, NULL, NULL, &evhttp);
    bufferevent_decref(c->socket);
    if (!evhttp) { /* evhttp has given up on it */
        free_connection(c);
        return;
    }
    c->evhttp = evhttp;
    evhttp_connection_set_closecb(c->evhttp, on_close, c);
    /* A read timeout would also run while the client rightly waits for us. */
    bufferevent_set_timeouts(c->socket, NULL, &(struct timeval){.tv_sec = limits->idle_seconds});
    if (!evbuffer_add_cb(bufferevent_get_input(c->socket), on_buffer_change, c) ||
        !evbuffer_add_cb(bufferevent_get_output(c->socket), on_buffer_change, c)) {
        hang_up(c);
    } else if (make_room(c->http)) {
        enter(c, WAITING);
    } else {
        wh_set_error("all of this server's %d connections are in use (--max-connections); try "
                     "again shortly",
                     limits->connections);
        turn_away(c, PROBLEM_CONNECTIONS);
    }
}

static void on_review(evutil_socket_t descriptor, short what, void *context) {
    (void)descriptor, (void)what;
    http_connection *c = context;
    if (c->phase == NEW) adopt(c);
    else if (is_flooded(c)) hang_up(c);
    else if (is_overdue_with_key(c)) turn_away(c, access_refuse_key());
    else if (c->phase == WAITING) reword_error(c);
}

/* On NULL, evhttp makes a socket of its own, whose requests on_request refuses. */
static struct bufferevent *on_accept(struct event_base *base, void *http) {
    http_connection *c = calloc(1, sizeof *c);
    if (!c) return NULL;
    c->http = http;
    c->stranger = c->http->desc.access->has_key;
    list(c);
    c->review = evtimer_new(base, on_review, c);
    c->deadline = evtimer_new(base, on_deadline, c);
    if (c->review && c->deadline) c->socket = bufferevent_socket_new(base, -1, 0);
    if (!c->socket) {
        free_connection(c);
        return NULL;
    }
    bufferevent_incref(c->socket);
    event_active(c->review, 0, 0);
    return c->socket;
}

/* ---- Requests ---- */

static void on_reply_sent(struct evhttp_request *request, void *context) {
    (void)request;
    enter(context, WAITING);
}

/* evhttp stops reading until the reply starts, and so would not see the client leave. */
static void keep_reading(struct bufferevent *socket) {
    bufferevent_data_cb on_write;
    bufferevent_event_cb on_event;
    void *context;
    bufferevent_getcb(socket, NULL, &on_write, &on_event, &context);
    bufferevent_setcb(socket, NULL, on_write, on_event, context);
    bufferevent_enable(socket, EV_READ);
}

static void on_request(struct evhttp_request *request, void *context) {
    http_server *http = context;
    http_connection *c = TAILQ_FIRST(&http->in_phase[WAITING]);
    while (c && c->evhttp != evhttp_request_get_connection(request)) c = TAILQ_NEXT(c, link);
    if (!c) {
        evhttp_send_error(request, HTTP_SERVUNAVAIL, NULL);
        return;
    }
    enter(c, REPLYING);
    c->request = request;
    evhttp_request_set_on_complete_cb(request, on_reply_sent, c);
    keep_reading(c->socket);
    http->desc.handle(http->desc.context, c, request);
}

/* ---- Replies ---- */

static void add_headers(http_connection *c, problem kind, const char *content_type) {
    struct evkeyvalq *headers = evhttp_request_get_output_headers(c->request);
    evhttp_add_header(headers, "Content-Type", content_type);
    evhttp_add_header(headers, "Cache-Control", "no-store");
    if (kind == PROBLEM_KEY) evhttp_add_header(headers, "WWW-Authenticate", "Bearer");
    if (kind == PROBLEM_QUEUE) evhttp_add_header(headers, "Retry-After", "1");
    if (c->http->draining) evhttp_add_header(headers, "Connection", "close");
}

/* Comes before evhttp's last call, which may free the connection. */
static struct evhttp_request *complete(http_connection *c, problem kind) {
    struct evhttp_request *request = c->request;
    metrics_count_reply(c->http->desc.metrics, kind);
    c->request = NULL;
    c->watcher = NULL;
    c->streaming = c->behind = false;
    return request;
}

void http_reply(http_connection *c, problem kind, const char *content_type, struct evbuffer *body) {
    if (evhttp_request_get_command(c->request) == EVHTTP_REQ_HEAD)
        evbuffer_drain(body, evbuffer_get_length(body));
    add_headers(c, kind, content_type);
    const problem_info *info = problem_get_info(kind);
    evhttp_send_reply(complete(c, kind), info->status, info->reason, body);
}

void http_refuse(http_connection *c, problem kind) {
    struct evbuffer *body = evhttp_request_get_output_buffer(c->request);
    problem_write(body, kind, wh_last_error());
    http_reply(c, kind, "application/json", body);
}

static void on_stream_sent(struct evhttp_connection *evhttp, void *context) {
    (void)evhttp;
    http_connection *c = context;
    if (c->behind && c->watcher) c->watcher(c->watcher_context, HTTP_CLIENT_CAUGHT_UP);
    c->behind = false;
}

static void start_stream(http_connection *c) {
    /* HTTP/1.0 has no chunks, so only closing can end its stream. */
    if (c->request->minor == 0)
        evhttp_remove_header(evhttp_request_get_input_headers(c->request), "Connection");
    add_headers(c, PROBLEM_NONE, "text/event-stream");
    evhttp_add_header(evhttp_request_get_output_headers(c->request), "X-Accel-Buffering", "no");
    evhttp_send_reply_start(c->request, HTTP_OK, "OK");
    c->streaming = true;
}

void http_stream(http_connection *c, struct evbuffer *events) {
    if (!c->streaming) start_stream(c);
    size_t backlog = evbuffer_get_length(bufferevent_get_output(c->socket));
    evhttp_send_reply_chunk_with_cb(c->request, events, on_stream_sent, c);
    if (c->behind || backlog < BEHIND_BYTES) return;
    c->behind = true;
    if (c->watcher) c->watcher(c->watcher_context, HTTP_CLIENT_BEHIND);
}

void http_end_stream(http_connection *c, problem kind) { evhttp_send_reply_end(complete(c, kind)); }

void http_watch(http_connection *c, http_watcher *watcher, void *context) {
    c->watcher = watcher;
    c->watcher_context = context;
}

/* ---- The server ---- */

wh_status http_create(const http_desc *desc, http_server **created) {
    http_server *http = wh_calloc(1, sizeof *http, "the HTTP server");
    if (!http) return WH_NO_MEMORY;
    http->desc = *desc;
    for (int p = 0; p < PHASES; p++) TAILQ_INIT(&http->in_phase[p]);
    http->evhttp = evhttp_new(desc->base);
    if (!http->evhttp) {
        free(http);
        return WH_FAIL(WH_NO_MEMORY, "out of memory for the HTTP server");
    }
    evhttp_set_max_headers_size(http->evhttp, HEADER_BYTES);
    evhttp_set_max_body_size(http->evhttp, (ev_ssize_t)desc->limits.body_bytes);
    evhttp_set_allowed_methods(http->evhttp, UINT16_MAX & ~EVHTTP_REQ_CONNECT);
    evhttp_set_bevcb(http->evhttp, on_accept, http);
    evhttp_set_gencb(http->evhttp, on_request, http);
    *created = http;
    return WH_OK;
}

void http_destroy(http_server *http) {
    if (!http) return;
    http->draining = false;
    evhttp_free(http->evhttp);
    free(http);
}

wh_status http_listen(http_server *http, int descriptor) {
    struct evconnlistener *listener = evconnlistener_new(
        http->desc.base, NULL, NULL, LEV_OPT_CLOSE_ON_EXEC, SOMAXCONN, descriptor);
    if (!listener) return WH_FAIL(WH_NETWORK, "cannot listen: %s", strerror(errno));
    http->listener = evhttp_bind_listener(http->evhttp, listener);
    if (http->listener) return WH_OK;
    evconnlistener_free(listener);
    return WH_FAIL(WH_NO_MEMORY, "out of memory for the HTTP server");
}

void http_drain(http_server *http) {
    int descriptor = evhttp_bound_socket_get_fd(http->listener);
    evhttp_del_accept_socket(http->evhttp, http->listener);
    shutdown(descriptor, SHUT_RDWR); /* so that a proxy is refused, and tries another replica */
    http->draining = true;
    note_counts(http);
}
