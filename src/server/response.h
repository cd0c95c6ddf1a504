/* Writes an HTTP response: its status line, its headers and its body's framing.
 *
 * `headers` are whole lines. Each of these returns false if memory ran out. */
#ifndef WH_SERVER_RESPONSE_H
#define WH_SERVER_RESPONSE_H

#include "server/framing.h"
#include "server/problem.h"

typedef struct response {
    bool to_head, to_http_1_0;
    bool closes; /* it is the connection's last */
} response;

response response_to(const http_request *request);

/* Tells a client that waits with its body to send it. */
bool response_continue(struct evbuffer *output);

/* Status 200. It empties `body`. */
bool response_whole(const response *r, struct evbuffer *output, const char *headers,
                    struct evbuffer *body);

/* An error as JSON, whose message is wh_last_error(). */
bool response_refuse(const response *r, struct evbuffer *output, problem kind, const char *headers);

/* Status 200, with a body of unknown length. A piece must not be empty, and is emptied. */
bool response_start(response *r, struct evbuffer *output, const char *headers);
bool response_piece(const response *r, struct evbuffer *output, struct evbuffer *piece);
bool response_end(const response *r, struct evbuffer *output);

#endif
