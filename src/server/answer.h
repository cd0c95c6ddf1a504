/* Turns the engine's events into OpenAI's JSON: one body, or server-sent events as they come. */
#ifndef WH_SERVER_ANSWER_H
#define WH_SERVER_ANSWER_H

#include "server/request.h"

typedef struct answer answer;

/* All three must outlive the answer, which appends to `output`. */
wh_status answer_create(const service *s, const request *r, struct evbuffer *output, answer **a);
void answer_destroy(answer *a);

/* Takes an event of the request's prompt number `index`. The last prompt's end completes the
 * output. After a failure, the output may end inside an event. */
wh_status answer_take(answer *a, int index, const wh_event *event);

bool answer_is_complete(const answer *a);

#endif
