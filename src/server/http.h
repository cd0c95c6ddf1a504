/* HTTP connections within limits. All of this belongs to the event loop's thread. */
#ifndef WH_SERVER_HTTP_H
#define WH_SERVER_HTTP_H

#include "server/access.h"
#include "server/budget.h"

typedef struct http_server http_server;
typedef struct http_connection http_connection;

typedef struct http_limits {
    size_t body_bytes;
    int connections;
    int idle_seconds; /* to send a whole request, or to take any more of a reply */
} http_limits;

/* Must lead to a reply on the connection, now or later. The request is valid during the call, which
 * may take its body and leave an empty one. */
typedef void http_handler(void *context, http_connection *connection, http_request *request);

typedef struct http_desc {
    struct event_base *base;
    http_limits limits;
    const access_rule *access; /* a request that it refuses may have only a short body */
    metrics *metrics;
    budget *budget;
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

/* `headers` are whole lines. The first of these will do for most replies. */
#define HTTP_JSON "Content-Type: application/json\r\n"

/* A complete reply with status 200, which empties `body`. */
void http_reply(http_connection *connection, const char *headers, struct evbuffer *body);

/* A complete reply with an error, whose message is wh_last_error(). */
void http_refuse(http_connection *connection, problem kind, const char *headers);

/* A reply with status 200, in pieces. Sending one empties it. `kind` is for the metrics. */
void http_start(http_connection *connection, const char *headers);
void http_send(http_connection *connection, struct evbuffer *piece);
void http_end(http_connection *connection, problem kind);

/* Completes a reply that has started by closing the connection. */
void http_abort(http_connection *connection, problem kind);

/* Whether so much is unsent that the next piece should wait. */
bool http_is_behind(const http_connection *connection);

typedef enum http_client_state {
    HTTP_CLIENT_CAUGHT_UP, /* every piece so far has been sent */
    HTTP_CLIENT_GONE,      /* the connection must be forgotten */
} http_client_state;

typedef void http_watcher(void *context, http_client_state state);

/* Tells what becomes of the client until the reply is complete, though never during a call to one
 * of these functions. */
void http_watch(http_connection *connection, http_watcher *watcher, void *context);

#endif
