/* A request's prompts as token ids. */
#ifndef WH_SERVER_PROMPT_H
#define WH_SERVER_PROMPT_H

#include <jansson.h>

#include "server/service.h"
#include "tokenizer/text.h"

/* A zeroed prompt may be freed, as may one whose reading failed. */
typedef struct prompt {
    int32_t *ids;           /* [count], at least one */
    size_t count, distinct; /* the second only under a repetition penalty */
    wh_list text;           /* as the client would read it; empty for a chat */
} prompt;

/* How many prompts the `prompt` field holds, and one of them: a string or a list of ids. */
size_t prompt_count_in(const json_t *field);
wh_status prompt_read(const service *s, const json_t *field, size_t index, prompt *p);

/* A chat's fields, as the request has them. */
typedef struct prompt_chat {
    json_t *messages;
    json_t *variables; /* NULL, or an object for the template */
    bool no_reply, continues;
} prompt_chat;

wh_status prompt_read_chat(const service *s, const prompt_chat *chat, prompt *p);

/* Fails with WH_FULL: the format, and then the context in the words that clients look for. */
wh_status prompt_fail_context(const service *s, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

void prompt_free(prompt *p);

/* Copies a JSON array of the model's token ids into ids[its size]. name is the field's. */
wh_status prompt_read_ids(const service *s, const json_t *array, const char *name, int32_t *ids);

#endif
