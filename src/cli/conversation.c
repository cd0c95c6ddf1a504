/* Keeps a conversation's messages, and encodes them. */
#include "cli/conversation.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/utf8.h"

cli_option conversation_system_option(conversation_options *options) {
    return (cli_option){"system", "TEXT", "the system prompt (default: the template's own, if any)",
                        .text = &options->system};
}

cli_option conversation_template_option(conversation_options *options) {
    return (cli_option){"chat-template", "FILE", "a Jinja template in place of the model's",
                        .text = &options->template_path};
}

wh_status conversation_open(conversation *c, const runner *r, const conversation_options *options) {
    *c = (conversation){.tokenizer = r->tokenizer, .system = options->system};
    size_t length = c->system ? strlen(c->system) : 0;
    if (wh_utf8_valid_length((wh_span){c->system, length}) < length)
        return WH_FAIL(WH_INVALID, "--system is not UTF-8");
    wh_status status =
        wh_model_open_chat_template(r->model, options->template_path, &c->chat_template);
    if (status == WH_NOT_FOUND && !options->template_path)
        return WH_FAIL(status, "%s with --chat-template", wh_last_error());
    WH_TRY(status);
    c->stop_id = wh_chat_template_stop_id(c->chat_template, c->tokenizer);
    if (c->stop_id >= r->info->vocabulary) c->stop_id = -1;
    return WH_OK;
}

void conversation_close(conversation *c) {
    conversation_remove(c, 0, c->count);
    free(c->messages);
    free(c->ids);
    wh_chat_template_destroy(c->chat_template);
}

wh_status conversation_add(conversation *c, const char *text, size_t length) {
    wh_message *grown = reallocarray(c->messages, c->count + 1, sizeof *grown);
    if (!grown) return WH_FAIL(WH_NO_MEMORY, "out of memory for the conversation");
    c->messages = grown;
    char *copy = wh_calloc(length + 1, 1, "a message");
    if (!copy) return WH_NO_MEMORY;
    const char *role = c->count % 2 ? "assistant" : "user";
    c->messages[c->count++] = (wh_message){role, memcpy(copy, text, length), length};
    return WH_OK;
}

void conversation_remove(conversation *c, size_t begin, size_t end) {
    for (size_t i = begin; i < end; i++) free((void *)c->messages[i].content);
    for (size_t i = end; i < c->count; i++) c->messages[i - (end - begin)] = c->messages[i];
    c->count -= end - begin;
}

wh_status conversation_encode(conversation *c, size_t first) {
    wh_message *messages = wh_calloc(c->count + 1, sizeof *messages, "the conversation");
    if (!messages) return WH_NO_MEMORY;
    wh_chat chat = {messages};
    if (c->system) messages[chat.count++] = (wh_message){"system", c->system};
    for (size_t i = first; i < c->count; i++) messages[chat.count++] = c->messages[i];
    free(c->ids);
    c->ids = NULL;
    wh_status status = wh_chat_encode(c->chat_template, c->tokenizer, &chat, &c->ids, &c->id_count);
    free(messages);
    return status;
}

wh_request_desc conversation_request(const conversation *c) {
    return (wh_request_desc){.prompt = {c->ids, (int)c->id_count},
                             .chat_reply = true,
                             .stop_ids = &c->stop_id,
                             .stop_id_count = c->stop_id >= 0};
}
