/* Gives a conversation to a template, and what that prints to the tokenizer. */
#include "text/chat_template.h"

#include <stdlib.h>
#include <time.h>

#include "base/memory.h"
#include "base/sizes.h"
#include "checkpoint/json_file.h"
#include "text/jinja/render.h"
#include "text/tokenizer.h"
#include "text/utf8.h"

enum {
    MAX_SOURCE_BYTES = 256 << 10,
    MAX_MESSAGES = 1 << 16,
    MAX_CONVERSATION_BYTES = 16 << 20,
    MAX_ROLE_BYTES = 64,
    MESSAGE_SIZE = 256, /* what a message adds to the limits of a job, beside its bytes */
};

#define ROLE_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-"

struct wh_chat_template {
    wh_job parse; /* owns the tree */
    const wh_node *statements;
    json_t *constants;
};

typedef struct parsing {
    wh_span source;
    wh_chat_template *made;
} parsing;

static void parse(wh_job *job, void *context) {
    parsing *p = context;
    p->made->statements = wh_template_parse(job, p->source);
}

wh_status wh_chat_template_compile(wh_span source, json_t *constants,
                                   wh_chat_template **chat_template) {
    if (source.length > MAX_SOURCE_BYTES)
        return WH_FAIL(WH_UNSUPPORTED, "the chat template has %zu bytes; the limit is %d",
                       source.length, MAX_SOURCE_BYTES);
    wh_chat_template *made = wh_calloc(1, sizeof *made, "a chat template");
    if (!made) return WH_NO_MEMORY;
    made->constants = json_incref(constants);
    wh_status status = wh_job_run(&made->parse, source.length, parse, &(parsing){source, made});
    if (status == WH_OK) *chat_template = made;
    else wh_chat_template_destroy(made);
    return status;
}

/* No text gives no object. */
static wh_status parse_object(const char *text, const char *what, json_t **object) {
    *object = NULL;
    if (!text) return WH_OK;
    json_error_t error;
    json_t *value = wh_json_parse(text, strlen(text), JSON_ALLOW_NUL | JSON_DECODE_ANY, &error);
    if (!value) return WH_FAIL(WH_INVALID, "the template's %s are not JSON: %s", what, error.text);
    if (!json_is_object(value)) {
        json_decref(value);
        return WH_FAIL(WH_INVALID, "the template's %s must be a JSON object, in { and }", what);
    }
    *object = value;
    return WH_OK;
}

wh_status wh_chat_template_create(const char *source, size_t length, const char *constants,
                                  wh_chat_template **chat_template) {
    WH_REQUIRE(source);
    WH_REQUIRE(chat_template);
    json_t *object;
    WH_TRY(parse_object(constants, "constants", &object));
    wh_status status = wh_chat_template_compile((wh_span){source, length}, object, chat_template);
    json_decref(object);
    return status;
}

void wh_chat_template_destroy(wh_chat_template *chat_template) {
    if (!chat_template) return;
    wh_job_free(&chat_template->parse);
    json_decref(chat_template->constants);
    free(chat_template);
}

double wh_chat_template_largest_number(const wh_chat_template *chat_template) {
    return chat_template->parse.largest_number;
}

int32_t wh_chat_template_stop_id(const wh_chat_template *chat_template,
                                 const wh_tokenizer *tokenizer) {
    wh_span token = wh_field_span(json_object_get(chat_template->constants, "eos_token"));
    int32_t *ids;
    size_t count;
    if (wh_tokenizer_encode(tokenizer, token.data, token.length, false, &ids, &count) != WH_OK)
        return WH_NO_ID;
    int32_t id = count == 1 ? *ids : WH_NO_ID;
    free(ids);
    return id;
}

static wh_span span_of(const char *text, size_t length) {
    return (wh_span){text, length || !text ? length : strlen(text)};
}

static wh_status check_text(wh_span text, size_t index, const char *field, size_t *bytes) {
    *bytes = wh_size_add(*bytes, text.length);
    if (*bytes > MAX_CONVERSATION_BYTES)
        return WH_FAIL(WH_INVALID, "the conversation is over the limit of %d MiB",
                       MAX_CONVERSATION_BYTES >> 20);
    size_t valid = wh_utf8_valid_length(text);
    if (valid == text.length) return WH_OK;
    return WH_FAIL(WH_INVALID, "messages[%zu].%s is not UTF-8 at byte offset %zu", index, field,
                   valid);
}

/* *size is what the limits of its job grow with. */
static wh_status check_chat(const wh_chat *chat, size_t *size) {
    WH_REQUIRE(chat);
    WH_TRY(wh_check_range("the number of messages", chat->count, 1, MAX_MESSAGES));
    WH_REQUIRE(chat->messages);
    size_t bytes = span_of(chat->variables, 0).length;
    for (size_t i = 0; i < chat->count; i++) {
        const wh_message *message = &chat->messages[i];
        size_t role_bytes = message->role ? strspn(message->role, ROLE_LETTERS) : 0;
        if (!role_bytes || role_bytes > MAX_ROLE_BYTES || message->role[role_bytes])
            return WH_FAIL(WH_INVALID, "messages[%zu].role must be 1 to %d letters, digits, _ or -",
                           i, MAX_ROLE_BYTES);
        if (!message->content) return WH_FAIL(WH_INVALID, "messages[%zu].content is NULL", i);
        WH_TRY(
            check_text(span_of(message->content, message->content_length), i, "content", &bytes));
        WH_TRY(check_text(span_of(message->name, 0), i, "name", &bytes));
    }
    *size = bytes + chat->count * MESSAGE_SIZE;
    return WH_OK;
}

typedef struct rendering {
    const wh_chat_template *template;
    const wh_chat *chat;
    json_t *variables;
    wh_value prompt;
} rendering;

static wh_value make_messages(wh_job *job, const wh_chat *chat) {
    wh_value role = wh_word(job, "role"), content = wh_word(job, "content");
    wh_value name = wh_word(job, "name"), list = {LIST};
    for (const wh_message *m = chat->messages; m < chat->messages + chat->count; m++) {
        wh_value dict = {DICT};
        wh_dict_set(job, &dict, role, wh_word(job, m->role));
        wh_dict_set(job, &dict, content,
                    wh_string(job, span_of(m->content, m->content_length), QUOTED));
        if (m->name) wh_dict_set(job, &dict, name, wh_string(job, span_of(m->name, 0), QUOTED));
        wh_list_push(job, &list, dict);
    }
    return list;
}

static wh_value make_dict(wh_job *job, json_t *object, wh_letter mark) {
    return object ? wh_value_from_json(job, object, mark) : (wh_value){DICT};
}

/* From the outside in: the defaults of transformers, the caller's variables, then ours. */
static void render(wh_job *job, void *context) {
    rendering *r = context;
    wh_scope defaults = {job, {DICT}};
    wh_dict_set(job, &defaults.variables, wh_word(job, "tools"), (wh_value){NONE});
    wh_dict_set(job, &defaults.variables, wh_word(job, "documents"), (wh_value){NONE});
    wh_scope callers = {job, make_dict(job, r->variables, QUOTED), &defaults};
    wh_scope own = {job, make_dict(job, r->template->constants, 0), &callers};
    wh_dict_set(job, &own.variables, wh_word(job, "messages"), make_messages(job, r->chat));
    wh_dict_set(job, &own.variables, wh_word(job, "add_generation_prompt"),
                wh_boolean(!r->chat->no_reply));
    for (size_t i = 0; i < own.variables.length; i += 2) {
        const char *name = wh_string_text(job, own.variables.items[i]).data;
        if (json_object_get(r->variables, name))
            wh_job_fail(job, WH_INVALID, "the template's variable %s cannot be set", name);
    }
    r->prompt = wh_render(&own, r->template->statements);
}

/* A space is never marked: some tokenizers read it as part of the special token that follows. */
static wh_status write_prompt(wh_value prompt, wh_draft *draft) {
    WH_TRY(wh_list_reserve(&draft->text, prompt.length * WH_UTF8_MAX));
    WH_TRY(wh_list_reserve(&draft->quoted, prompt.length * WH_UTF8_MAX));
    uint8_t *text = draft->text.data;
    bool *quoted = draft->quoted.data;
    size_t bytes = 0;
    for (size_t i = 0; i < prompt.length; i++) {
        int32_t code = wh_code(prompt.letters[i]);
        text[bytes] = code;
        size_t end = bytes + (code < 0x80 ? 1 : utf8proc_encode_char(code, text + bytes));
        while (bytes < end) quoted[bytes++] = prompt.letters[i] & QUOTED && code != ' ';
    }
    draft->text.bytes = draft->quoted.bytes = bytes;
    return WH_OK;
}

static wh_status make_prompt(const wh_chat_template *chat_template, const wh_chat *chat,
                             wh_draft *draft) {
    WH_REQUIRE(chat_template);
    size_t size;
    WH_TRY(check_chat(chat, &size));
    rendering r = {chat_template, chat};
    WH_TRY(parse_object(chat->variables, "variables", &r.variables));
    wh_job job = {.time = chat->time ? chat->time : time(NULL)};
    wh_status status = wh_job_run(&job, size, render, &r);
    if (status == WH_OK) status = write_prompt(r.prompt, draft);
    wh_job_free(&job);
    json_decref(r.variables);
    return status;
}

wh_status wh_chat_encode(const wh_chat_template *chat_template, const wh_tokenizer *tokenizer,
                         const wh_chat *chat, int32_t **ids, size_t *count) {
    wh_draft draft = {0};
    wh_status status = make_prompt(chat_template, chat, &draft);
    if (status == WH_OK)
        status =
            wh_tokenizer_encode_passage(tokenizer, wh_draft_passage(&draft), false, ids, count);
    wh_draft_free(&draft);
    return status;
}

wh_status wh_chat_render(const wh_chat_template *chat_template, const wh_chat *chat, char **text,
                         size_t *length) {
    WH_REQUIRE(text);
    WH_REQUIRE(length);
    wh_draft draft = {0};
    wh_status status = make_prompt(chat_template, chat, &draft);
    if (status == WH_OK) status = wh_list_append(&draft.text, "", 1);
    if (status == WH_OK) {
        *text = draft.text.data;
        *length = draft.text.bytes - 1;
        draft.text.data = NULL;
    }
    wh_draft_free(&draft);
    return status;
}
