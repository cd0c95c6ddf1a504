/* Keeps a conversation's messages, and encodes them. */
#include "cli/conversation.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "jinja/chat_template.h"
#include "tokenizer/text.h"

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
    return status;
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
    if (begin < end && begin < c->encoded) c->encoded = 0;
}

/* ---- Encoding ---- */

typedef struct id_list {
    int32_t *ids;
    size_t count;
} id_list;

/* Encodes the system's message, the first `head` others, and those from begin to end - 1. */
static wh_status encode(const conversation *c, size_t head, size_t begin, size_t end, id_list *p) {
    wh_message *messages = wh_calloc(1 + head + end - begin, sizeof *messages, "the conversation");
    if (!messages) return WH_NO_MEMORY;
    wh_chat chat = {messages};
    if (c->system) messages[chat.count++] = (wh_message){"system", c->system};
    for (size_t i = 0; i < head; i++) messages[chat.count++] = c->messages[i];
    for (size_t i = begin; i < end; i++) messages[chat.count++] = c->messages[i];
    wh_status status = wh_chat_encode(c->chat_template, c->tokenizer, &chat, &p->ids, &p->count);
    free(messages);
    return status;
}

static size_t common_start(id_list a, id_list b) {
    size_t count = 0;
    while (count < a.count && count < b.count && a.ids[count] == b.ids[count]) count++;
    return count;
}

/* An excerpt is the conversation without its middle messages. `before` is its prompt without the
 * new messages, and `after` with them. If c->ids is `before` with one run of ids inserted, and the
 * new messages change nothing ahead of that run, c->ids becomes `after` with the same run. */
static bool splice(conversation *c, id_list before, id_list after) {
    if (before.count > c->id_count) return false;
    size_t gap = common_start(before, (id_list){c->ids, c->id_count});
    size_t gap_length = c->id_count - before.count, unchanged = common_start(before, after);
    if (unchanged < gap || !after.count) return false;
    for (size_t i = gap; i < before.count; i++)
        if (before.ids[i] != c->ids[gap_length + i]) return false;
    int32_t *ids = reallocarray(c->ids, gap_length + after.count, sizeof *ids);
    if (!ids) return false;
    memcpy(ids + gap_length + gap, after.ids + gap, (after.count - gap) * sizeof *ids);
    c->ids = ids;
    c->id_count = gap_length + after.count;
    return true;
}

/* Brings `ids` up to date from the first and the last messages alone, if that can be done.
 *
 * A template sees the whole conversation, and may treat the messages near either end in its own
 * way: it may move the system prompt, or drop old reasoning. So each end of the excerpt is longer
 * than any number that the template could count them by. */
static bool encode_new_messages(conversation *c) {
    enum { SPARE_TURNS = 3 };
    double turns = SPARE_TURNS + c->chat_template->parse.largest_number;
    if (16 * turns > (double)c->encoded) return false; /* it would save too little */
    size_t kept = 2 * (size_t)turns, begin = c->encoded / 2 * 2 - kept;
    id_list before = {0}, after = {0};
    bool done = encode(c, kept, begin, c->encoded, &before) == WH_OK &&
                encode(c, kept, begin, c->count, &after) == WH_OK && splice(c, before, after);
    free(before.ids);
    free(after.ids);
    return done;
}

wh_status conversation_encode(conversation *c, size_t first) {
    if (first || !encode_new_messages(c)) {
        id_list whole;
        WH_TRY(encode(c, 0, first, c->count, &whole));
        free(c->ids);
        c->ids = whole.ids;
        c->id_count = whole.count;
    }
    c->encoded = first ? 0 : c->count;
    return WH_OK;
}
