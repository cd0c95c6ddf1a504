/* HTTP connections within limits. All of this belongs to the event loop's thread. */
#ifndef WH_SERVER_HTTP_H
#define WH_SERVER_HTTP_H

#include <event2/event.h>
#include <event2/http.h>

#include "server/access.h"
#include "server/metrics.h"

typedef struct http_server http_server;
typedef struct http_connection http_connection;

typedef struct http_limits {
    size_t body_bytes;
    int connections;
    int idle_seconds; /* to send a whole request, or to take any more of a reply */
} http_limits;

/* Must lead to a reply on the connection, now or later. The request is valid during the call. */
typedef void http_handler(void *context, http_connection *connection,
                          struct evhttp_request *request);

typedef struct http_desc {
    struct event_base *base;
    http_limits limits;
    const access_rule
        *access; /* a client that has not shown its key may send only short requests */
    metrics *metrics;
    http_handler *handle;
    void *context;
} http_desc;

wh_status http_create(const http_desc *desc, http_server **http);

/* Closes every connection. */
void http_destroy(http_server *http);

/* Accepts clients on a bound socket, which stays the caller's. */
wh_status http_listen(http_server *http, int descriptor);

/* Accepts no more clients, and ends the event loop as soon as no reply is owed or unsent. */
void http_drain(http_server *http);

/* ---- Replies. Once one is complete, the caller must forget the connection. ---- */

/* A complete reply, which empties `body`. */
void http_reply(http_connection *connection, problem kind, const char *content_type,
                struct evbuffer *body);

/* A complete reply with an error, whose message is wh_last_error(). */
void http_refuse(http_connection *connection, problem kind);

/* Empties `events` into a stream of server-sent events, which the first call starts. */
void http_stream(http_connection *connection, struct evbuffer *events);

/* Completes a stream. kind is for the metrics. */
void http_end_stream(http_connection *connection, problem kind);

typedef enum http_client_state {
    HTTP_CLIENT_BEHIND,    /* much of the stream is unsent */
    HTTP_CLIENT_CAUGHT_UP, /* and now all of it is sent */
    HTTP_CLIENT_GONE,      /* the connection must be forgotten */
} http_client_state;

typedef void http_watcher(void *context, http_client_state state);

/* Tells what becomes of the client until the reply is complete. */
void http_watch(http_connection *connection, http_watcher *watcher, void *context);

#endif
