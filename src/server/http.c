/* A connection's life: it waits for a request, replies, and then waits again or closes. */
#include "server/http.h"

#include <errno.h>
#include <event2/bufferevent.h>
#include <event2/listener.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "server/response.h"

enum {
    STRANGER_BYTES = 64 << 10, /* of a body, from a client that has no access */
    PROGRESS_BYTES = 64 << 10, /* a client that moves this much is not stalled */
    LINGER_SECONDS = 5,        /* for a client to read the last reply */
    EVICT_SECONDS = 1,         /* a connection that is idle for longer gives way to a new one */
};

typedef enum phase { WAITING, REPLYING, CLOSING, PHASES } phase;

struct http_connection {
    http_server *http;
    struct bufferevent *socket;
    struct evbuffer *input, *output; /* the socket's */
    phase phase;
    double since; /* when the phase began */
    TAILQ_ENTRY(http_connection) link;
    struct event *deadline;
    claim claim;
    bool input_ended, dropped;

    framing framing;
    problem denial; /* what the access rule says of the request */

    response response;
    bool owed; /* from the handler's call until the reply is complete */
    http_watcher *watcher;
    void *watcher_context;
};

struct http_server {
    http_desc desc;
    struct evconnlistener *listener;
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
    c->claim.stalled_since = 0;
    list(c);
    int seconds = next == WAITING ? c->http->desc.limits.idle_seconds : LINGER_SECONDS;
    if (next == REPLYING) event_del(c->deadline);
    else event_add(c->deadline, &(struct timeval){.tv_sec = seconds});
    note_counts(c->http);
}

/* ---- Closing ---- */

static void hang_up(http_connection *c) {
    if (c->watcher) c->watcher(c->watcher_context, HTTP_CLIENT_GONE);
    if (c->owed) metrics_count_departure(c->http->desc.metrics);
    unlist(c);
    note_counts(c->http);
    claim_close(&c->claim);
    framing_restart(&c->framing);
    if (c->deadline) event_free(c->deadline);
    bufferevent_free(c->socket);
    free(c);
}

static void on_deadline(evutil_socket_t descriptor, short what, void *context) {
    (void)descriptor, (void)what;
    hang_up(context);
}

/* Hangs up before the loop next polls, when no caller is using the connection any more. */
static void drop(http_connection *c) {
    c->dropped = true;
    claim_set(&c->claim, 0);
    bufferevent_disable(c->socket, EV_READ | EV_WRITE);
    event_active(c->deadline, EV_TIMEOUT, 0);
}

static void discard_input(http_connection *c) {
    evbuffer_drain(c->input, evbuffer_get_length(c->input));
    claim_set(&c->claim, 0);
}

/* The socket stays open a while, since closing it on a client that is still sending loses the last
 * reply. As many connections may be closing as are being served. */
static void start_closing(http_connection *c) {
    bool has_room = c->http->counts[CLOSING] < c->http->desc.limits.connections;
    framing_restart(&c->framing);
    discard_input(c);
    enter(c, CLOSING);
    if (has_room) bufferevent_trigger(c->socket, EV_WRITE, BEV_TRIG_DEFER_CALLBACKS);
    else drop(c);
}

/* Refuses a request whose end is not known, or not worth waiting for, with wh_last_error(). */
static void turn_away(http_connection *c, problem kind) {
    response last = response_to(&c->framing.request);
    last.closes = true;
    metrics_count_reply(c->http->desc.metrics, kind);
    if (response_refuse(&last, c->output, kind, "")) start_closing(c);
    else drop(c);
}

/* Requests that were sent ahead of their turn can be sent again on a new connection. */
static void give_up_memory(void *context) {
    http_connection *c = context;
    if (c->phase == WAITING) {
        turn_away(c, PROBLEM_MEMORY);
    } else if (evbuffer_get_length(c->output) == 0) {
        c->response.closes = true;
        discard_input(c);
    } else {
        drop(c);
    }
}

/* ---- Requests ---- */

/* Checks the length that the client has announced so far, before any of it is held. */
static problem admit_body(http_connection *c) {
    const http_desc *desc = &c->http->desc;
    const http_request *r = &c->framing.request;
    if (c->denial && (r->length > STRANGER_BYTES || r->expects_continue))
        return access_check(desc->access, r);
    if (r->length > desc->limits.body_bytes) {
        wh_set_error("the body is over this server's limit of %zu bytes (--max-body)",
                     desc->limits.body_bytes);
        return PROBLEM_BODY_SIZE;
    }
    size_t room = r->chunked ? 2 * r->length : r->length; /* it grows by doubling */
    return claim_ask(&c->claim, room + evbuffer_get_length(c->input)) ? PROBLEM_NONE
                                                                      : PROBLEM_MEMORY;
}

static problem admit_head(http_connection *c) {
    const http_request *r = &c->framing.request;
    c->denial = access_check(c->http->desc.access, r);
    c->claim.stalled_since = wh_seconds();
    problem refusal = admit_body(c);
    bool waits = r->expects_continue && (r->length || r->chunked);
    if (!refusal && waits && evbuffer_get_length(c->input) == 0) response_continue(c->output);
    return refusal;
}

static size_t buffered_bytes(const http_connection *c) {
    return evbuffer_get_length(c->input) + evbuffer_get_length(c->output);
}

static void hand_over(http_connection *c) {
    enter(c, REPLYING);
    c->owed = true;
    c->response = response_to(&c->framing.request);
    claim_set(&c->claim, buffered_bytes(c));
    c->http->desc.handle(c->http->desc.context, c, &c->framing.request);
    framing_restart(&c->framing);
}

static void read_request(http_connection *c) {
    const wh_list *body = &c->framing.request.body;
    for (framing_news news = FRAMING_HEAD; news && c->phase == WAITING && !c->dropped;) {
        size_t progress = body->bytes / PROGRESS_BYTES;
        wh_status status = framing_read(&c->framing, c->input, &news);
        if (body->bytes / PROGRESS_BYTES > progress) c->claim.stalled_since = wh_seconds();
        problem refusal = PROBLEM_NONE;
        if (status != WH_OK) refusal = status == WH_NO_MEMORY ? PROBLEM_MEMORY : PROBLEM_INVALID;
        else if (news == FRAMING_HEAD) refusal = admit_head(c);
        else if (news == FRAMING_CHUNK) refusal = admit_body(c);
        else if (news == FRAMING_COMPLETE) hand_over(c);
        if (refusal) turn_away(c, refusal);
    }
}

/* Only by reading on can we see the client leave. What comes meanwhile is its next request. */
static void hold_input(http_connection *c) {
    size_t body = c->denial ? STRANGER_BYTES : c->http->desc.limits.body_bytes;
    if (evbuffer_get_length(c->input) > body + FRAMING_HEAD_BYTES) drop(c);
    else if (!claim_ask(&c->claim, buffered_bytes(c))) give_up_memory(c);
}

/* ---- The socket's callbacks ---- */

/* A client that has closed its sending half still gets the replies that need no waiting. */
static void close_if_ended(http_connection *c) {
    if (c->input_ended && (c->owed || evbuffer_get_length(c->output) == 0)) hang_up(c);
}

static void on_readable(struct bufferevent *socket, void *context) {
    (void)socket;
    http_connection *c = context;
    /* Many clients read a refusal only once they have sent their whole body. */
    if (c->phase == CLOSING && wh_seconds() - c->since < c->http->desc.limits.idle_seconds)
        event_add(c->deadline, &(struct timeval){.tv_sec = LINGER_SECONDS});
    if (c->phase == WAITING) read_request(c);
    else if (c->phase == REPLYING && !c->response.closes) hold_input(c);
    else evbuffer_drain(c->input, evbuffer_get_length(c->input));
}

static void on_sent(struct bufferevent *socket, void *context) {
    http_connection *c = context;
    if (c->dropped || evbuffer_get_length(c->output)) return;
    if (c->phase == CLOSING) {
        shutdown(bufferevent_getfd(socket), SHUT_WR);
    } else if (c->phase == REPLYING) {
        c->claim.stalled_since = 0;
        claim_set(&c->claim, buffered_bytes(c));
        if (c->owed) {
            if (c->watcher) c->watcher(c->watcher_context, HTTP_CLIENT_CAUGHT_UP);
        } else if (c->response.closes) {
            start_closing(c);
        } else {
            enter(c, WAITING);
            read_request(c);
        }
    }
    close_if_ended(c);
}

static void on_trouble(struct bufferevent *socket, short what, void *context) {
    (void)socket;
    http_connection *c = context;
    c->input_ended = what == (BEV_EVENT_EOF | BEV_EVENT_READING);
    if (c->input_ended) close_if_ended(c);
    else hang_up(c);
}

/* ---- Accepting ---- */

/* For the newest connection, which is already counted. */
static bool make_room(http_server *http) {
    if (http->counts[WAITING] + http->counts[REPLYING] <= http->desc.limits.connections)
        return true;
    http_connection *idlest = TAILQ_FIRST(&http->in_phase[WAITING]);
    if (wh_seconds() - idlest->since < EVICT_SECONDS) return false;
    hang_up(idlest);
    return true;
}

static void welcome(http_connection *c) {
    const http_limits *limits = &c->http->desc.limits;
    enter(c, WAITING);
    bufferevent_setcb(c->socket, on_readable, on_sent, on_trouble, c);
    /* A read timeout would also run while the client rightly waits for us. */
    bufferevent_set_timeouts(c->socket, NULL, &(struct timeval){.tv_sec = limits->idle_seconds});
    bufferevent_enable(c->socket, EV_READ);
    if (make_room(c->http)) return;
    wh_set_error("all of this server's %d connections are in use (--max-connections); try again "
                 "shortly",
                 limits->connections);
    turn_away(c, PROBLEM_CONNECTIONS);
}

static void on_accept(struct evconnlistener *listener, evutil_socket_t descriptor,
                      struct sockaddr *address, int length, void *context) {
    (void)listener, (void)address, (void)length;
    http_server *http = context;
    http_connection *c = calloc(1, sizeof *c);
    if (c) c->socket = bufferevent_socket_new(http->desc.base, descriptor, BEV_OPT_CLOSE_ON_FREE);
    if (!c || !c->socket) {
        evutil_closesocket(descriptor);
        free(c);
        return;
    }
    c->http = http;
    c->input = bufferevent_get_input(c->socket);
    c->output = bufferevent_get_output(c->socket);
    c->claim = (claim){give_up_memory, c};
    claim_open(&c->claim, http->desc.budget);
    framing_restart(&c->framing);
    list(c);
    c->deadline = evtimer_new(http->desc.base, on_deadline, c);
    if (c->deadline) welcome(c);
    else hang_up(c);
}

/* ---- Replies ---- */

static response *open_response(http_connection *c) {
    c->response.closes |= c->http->draining;
    return &c->response;
}

static void note_output(http_connection *c, bool written) {
    if (!written || c->dropped) {
        drop(c);
        return;
    }
    if (!c->claim.stalled_since) c->claim.stalled_since = wh_seconds();
    claim_set(&c->claim, buffered_bytes(c));
}

static void complete(http_connection *c, problem kind, bool written) {
    metrics_count_reply(c->http->desc.metrics, kind);
    c->owed = false;
    c->watcher = NULL;
    note_output(c, written);
    /* on_sent comes by itself only if something is left to send. */
    bufferevent_trigger(c->socket, EV_WRITE, BEV_TRIG_DEFER_CALLBACKS);
}

void http_reply(http_connection *c, const char *headers, struct evbuffer *body) {
    complete(c, PROBLEM_NONE, response_whole(open_response(c), c->output, headers, body));
}

void http_refuse(http_connection *c, problem kind, const char *headers) {
    complete(c, kind, response_refuse(open_response(c), c->output, kind, headers));
}

void http_start(http_connection *c, const char *headers) {
    note_output(c, response_start(open_response(c), c->output, headers));
}

void http_send(http_connection *c, struct evbuffer *piece) {
    if (evbuffer_get_length(piece)) note_output(c, response_piece(&c->response, c->output, piece));
}

void http_end(http_connection *c, problem kind) {
    complete(c, kind, response_end(&c->response, c->output));
}

void http_abort(http_connection *c, problem kind) { complete(c, kind, false); }

bool http_is_behind(const http_connection *c) {
    return c->dropped || evbuffer_get_length(c->output) >= PROGRESS_BYTES;
}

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
    *created = http;
    return WH_OK;
}

void http_destroy(http_server *http) {
    if (!http) return;
    http->draining = false;
    if (http->listener) evconnlistener_free(http->listener);
    for (int p = 0; p < PHASES; p++) {
        for (http_connection *c = TAILQ_FIRST(&http->in_phase[p]), *next; c; c = next) {
            next = TAILQ_NEXT(c, link);
            hang_up(c);
        }
    }
    free(http);
}

wh_status http_listen(http_server *http, int descriptor) {
    http->listener = evconnlistener_new(http->desc.base, on_accept, http, LEV_OPT_CLOSE_ON_EXEC,
                                        SOMAXCONN, descriptor);
    return http->listener ? WH_OK : WH_FAIL(WH_NETWORK, "cannot listen: %s", strerror(errno));
}

void http_drain(http_server *http) {
    evconnlistener_disable(http->listener);
    /* So that a proxy is refused, and tries another replica. */
    shutdown(evconnlistener_get_fd(http->listener), SHUT_RDWR);
    http->draining = true;
    note_counts(http);
}
