/* What the server serves. */
#ifndef WH_SERVER_SERVICE_H
#define WH_SERVER_SERVICE_H

#include "writehead/chat.h"
#include "writehead/engine.h"

/* All of it is borrowed, and constant while the server runs. */
typedef struct service {
    const char *name; /* the model's, in requests and answers; UTF-8 */
    const wh_model_info *model;
    const wh_tokenizer *tokenizer;
    const wh_chat_template *chat_template; /* NULL if there is none that can be used */
    wh_engine *engine;

    /* For the fields that a request leaves out. Its logit_bias adds to these biases. */
    wh_sampling sampling;            /* but for the seed */
    const char *const *stop_strings; /* [stop_string_count] */
    int stop_string_count;
    int max_tokens; /* lowers the usual default; 0: it does not */
} service;

#endif
