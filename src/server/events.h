/* The engine's events, copied into a buffer so that they outlive their step and can pass to the
 * event loop. They take a fraction of the room of the JSON that they become there. */
#ifndef WH_SERVER_EVENTS_H
#define WH_SERVER_EVENTS_H

#include "server/answer.h"

/* Appends an event of the request's prompt number `index`, whole or not at all. */
wh_status events_put(struct evbuffer *events, int index, const wh_event *event);

/* Gives events to the answer and writes what they make due, until none is left or the output has
 * `limit` bytes. */
wh_status events_answer(struct evbuffer *events, answer *a, struct evbuffer *output, size_t limit);

#endif
