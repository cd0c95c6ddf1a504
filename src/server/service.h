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
    wh_sampling sampling; /* for the fields that a request leaves out, but for the seed */
} service;

#endif
