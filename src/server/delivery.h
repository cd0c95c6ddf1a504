/* Sends a job's answer to its client, no faster than the client reads. All of this belongs to the
 * event loop's thread. */
#ifndef WH_SERVER_DELIVERY_H
#define WH_SERVER_DELIVERY_H

#include "server/answer.h"
#include "server/http.h"

/* Set `connection`, open `claim`, and leave the rest zero. */
typedef struct delivery {
    http_connection *connection; /* NULL once the reply is complete, or the client has gone */
    claim claim;
    struct evbuffer *events; /* from the engine, and not yet given to the answer */

    const request *request;
    size_t request_bytes;
    answer *answer;
    struct evbuffer *piece;
    bool started; /* the status line is out */
    bool midway;  /* what is out ends inside a body or an event */
} delivery;

/* Claims the memory of a request that has been read, and which must outlive the delivery. */
wh_status delivery_open(delivery *d, const request *r, const service *s);

/* Sends as much as the client has room for. True if that was all there is so far. */
bool delivery_advance(delivery *d);

/* Completes the reply with an error, whose message is wh_last_error(). */
void delivery_fail(delivery *d, problem kind);

/* Forgets the connection, and frees all that it holds. The claim stays open, at 0. */
void delivery_close(delivery *d);

#endif
