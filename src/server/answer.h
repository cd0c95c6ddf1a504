/* Turns the engine's events into OpenAI's JSON: one body, or server-sent events as they come. */
#ifndef WH_SERVER_ANSWER_H
#define WH_SERVER_ANSWER_H

#include "server/request.h"

typedef struct answer answer;

/* The service and the request must outlive the answer. */
wh_status answer_create(const service *s, const request *r, answer **a);
void answer_destroy(answer *a);

/* Takes an event of the request's prompt number `index`, with that prompt's usage so far. Whatever
 * was due before must have been written. */
wh_status answer_take(answer *a, int index, const wh_event *event, wh_request_usage usage);

/* Appends what is due: a stream's next events, or a body once the last prompt has ended. It stops
 * early only if the output has `limit` bytes, and the next call goes on from there. */
wh_status answer_write(answer *a, struct evbuffer *output, size_t limit);

/* Whether the writing stopped inside a choice, and whether it has come to the very end. */
bool answer_is_midway(const answer *a);
bool answer_is_written(const answer *a);

/* The memory that it holds, and the tokens that it has taken. */
size_t answer_bytes(const answer *a);
size_t answer_generated(const answer *a);

#endif
