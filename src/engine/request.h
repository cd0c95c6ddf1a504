/* What the scheduler and the step do to a request. */
#ifndef WH_ENGINE_REQUEST_H
#define WH_ENGINE_REQUEST_H

#include "engine/state.h"

/* Gives the choice its prompt and an empty text. */
wh_status wh_choice_begin(wh_choice *choice);

wh_status wh_choice_append(wh_choice *choice, const int32_t *tokens, int count);

/* The choice's first `count` tokens, as the prefix index takes them. */
wh_prompt wh_choice_prompt(const wh_choice *choice, int count);

/* Withdraws the request's choices and queues its last event. A failure's cause is wh_last_error. */
void wh_request_end(wh_request *request, wh_status status);

#endif
