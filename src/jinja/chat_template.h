/* What a chat template holds, and the calls that only the model and the server need. */
#ifndef WH_JINJA_CHAT_TEMPLATE_H
#define WH_JINJA_CHAT_TEMPLATE_H

#include <jansson.h>

#include "jinja/job.h"
#include "tokenizer/text.h"
#include "writehead/chat.h"

enum { WH_MAX_MESSAGES = 1 << 16, WH_MAX_CONVERSATION_BYTES = 16 << 20 };

struct wh_chat_template {
    wh_job parse; /* owns the tree */
    const struct wh_node *statements;
    json_t *constants;
};

/* wh_chat_template_create, with the constants as an object or NULL. */
wh_status wh_chat_template_compile(wh_span source, json_t *constants,
                                   wh_chat_template **chat_template);

/* The largest number that the template spells out, or 0. */
double wh_chat_template_largest_number(const wh_chat_template *chat_template);

/* Refuses a template that makes a prompt of one message from a user, but leaves that out. */
wh_status wh_chat_template_try(const wh_chat_template *chat_template);

/* A wh_chat, and what that has no fields for. */
typedef struct wh_full_chat {
    wh_chat chat;
    /* Optional: [chat.count], each NULL or an object of a message's other keys, which are quoted.
     */
    json_t *const *keys;
} wh_full_chat;

wh_status wh_chat_encode_full(const wh_chat_template *chat_template, const wh_tokenizer *tokenizer,
                              const wh_full_chat *full, int32_t **ids, size_t *count);

/* Parses a JSON object of a template's constants or variables. No text gives no object. */
wh_status wh_chat_parse_object(const char *text, const char *what, json_t **object);

#endif
