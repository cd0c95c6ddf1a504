/* The event loop's side of completions: it hands requests to the working threads, and their answers
 * to the clients. */
#ifndef WH_SERVER_DISPATCHER_H
#define WH_SERVER_DISPATCHER_H

#include "server/http.h"
#include "server/service.h"

typedef struct dispatcher dispatcher;

/* It holds at most max_queue requests beyond those that the engine can run at once. */
wh_status dispatcher_create(const service *s, struct event_base *base, metrics *m, budget *b,
                            int max_queue, dispatcher **d);

/* Comes after the connections have closed, and after dispatcher_work has returned. */
void dispatcher_destroy(dispatcher *d);

/* Runs the engine on the calling thread, which is not the event loop's, until dispatcher_stop. */
void dispatcher_work(dispatcher *d);
void dispatcher_stop(dispatcher *d);

/* Takes over the reply, and empties `body`. */
void dispatcher_accept(dispatcher *d, http_connection *connection, bool chat, wh_list *body);

/* Ends every answer with an error. */
void dispatcher_cut_short(dispatcher *d);

#endif
