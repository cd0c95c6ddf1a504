/* An answer's text as its tokens arrive, cut at the first stop string. */
#ifndef WH_ENGINE_ANSWER_TEXT_H
#define WH_ENGINE_ANSWER_TEXT_H

#include "writehead/engine.h"

typedef struct wh_answer_text wh_answer_text;

/* The tokenizer and the request must outlive it. */
wh_status wh_answer_text_create(const wh_tokenizer *tokenizer, const wh_request_desc *request,
                                wh_answer_text **text);
void wh_answer_text_destroy(wh_answer_text *text);

/* Takes a token's event with its id and any finish reason, and sets its text, which is valid until
 * the next call. A stop string becomes the finish reason. A control token that is hidden adds no
 * text, but a stop string may still spell it. */
wh_status wh_answer_text_push(wh_answer_text *text, wh_event *event);

/* Whether an answer leaves the token out: it is special, and not a think or tool tag. */
bool wh_is_control_token(const wh_tokenizer *tokenizer, int32_t id);

wh_status wh_check_stop_strings(const wh_request_desc *request);

#endif
