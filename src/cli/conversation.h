/* A conversation's messages, and the prompt that the model's chat template makes of them. */
#ifndef WH_CLI_CONVERSATION_H
#define WH_CLI_CONVERSATION_H

#include "cli/runner.h"
#include "writehead/chat.h"

typedef struct conversation_options {
    const char *system, *template_path; /* both optional */
} conversation_options;

cli_option conversation_system_option(conversation_options *options);
cli_option conversation_template_option(conversation_options *options);

/* A zeroed conversation may be closed, as may one whose opening failed. */
typedef struct conversation {
    const wh_tokenizer *tokenizer;
    wh_chat_template *chat_template;
    const char *system;

    /* The user's and the assistant's, in turn, without the system's. It owns their contents. */
    wh_message *messages;
    size_t count;
    int32_t *ids; /* [id_count]: the latest prompt */
    size_t id_count;
    size_t encoded; /* `ids` is the prompt for this many of the first messages; 0 if for others */
} conversation;

wh_status conversation_open(conversation *c, const runner *r, const conversation_options *options);
void conversation_close(conversation *c);

/* Adds a copy of the text, as the message of whoever's turn it is. */
wh_status conversation_add(conversation *c, const char *text, size_t length);

/* Removes messages begin to end - 1. */
void conversation_remove(conversation *c, size_t begin, size_t end);

/* Sets `ids` from the system's message and the others from `first` on. In a long conversation that
 * has only grown since the last call, the template's work does not grow with it. */
wh_status conversation_encode(conversation *c, size_t first);

#endif
