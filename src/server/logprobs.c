/* Spells tokens and writes their logprobs. */
#include "server/logprobs.h"

#include <stdlib.h>

#include "server/json_text.h"
#include "text/utf8.h"

enum { TOKENS, TOKEN_LOGPROBS, TOP_LOGPROBS, TEXT_OFFSET, CONTENT = 0 };

static const char *const completion_lists[] = {"tokens", "token_logprobs", "top_logprobs",
                                               "text_offset", NULL};
static const char *const chat_lists[] = {"content", NULL};

/* ---- Tokens ---- */

static json_t *spell_bytes(wh_span bytes) {
    char *text = NULL;
    size_t length;
    FILE *stream = open_memstream(&text, &length);
    if (!stream) return NULL;
    fputs("bytes:", stream);
    for (size_t i = 0; i < bytes.length; i++) fprintf(stream, "\\x%02x", (uint8_t)bytes.data[i]);
    json_t *string = fclose(stream) == 0 ? json_string(text) : NULL;
    free(text);
    return string;
}

/* Tokens are keys in a completion's top_logprobs, so those that are not text must stay distinct. */
static json_t *spell(const logprobs *l, int32_t id) {
    wh_span bytes;
    bytes.data = wh_tokenizer_bytes(l->tokenizer, id, &bytes.length);
    if (!bytes.data) return json_sprintf("token_id:%d", id);
    if (wh_utf8_valid_length(bytes) < bytes.length) return spell_bytes(bytes);
    return json_stringn_nocheck(bytes.data, bytes.length);
}

/* Frees the container if the step that filled it failed, so that NULL passes the failure up. */
static json_t *unless_failed(int result, json_t *container) {
    if (result == 0) return container;
    json_decref(container);
    return NULL;
}

/* ---- A chat's shape ---- */

static json_t *byte_list(const logprobs *l, int32_t id) {
    size_t length;
    const char *bytes = wh_tokenizer_bytes(l->tokenizer, id, &length);
    if (!bytes) return json_null();
    json_t *list = json_array();
    for (size_t i = 0; list && i < length; i++)
        list = unless_failed(json_array_append_new(list, json_integer((uint8_t)bytes[i])), list);
    return list;
}

static json_t *describe(const logprobs *l, wh_logprob token) {
    return json_pack("{so sf so}", "token", spell(l, token.id), "logprob", token.logprob, "bytes",
                     byte_list(l, token.id));
}

static json_t *chat_entry(const logprobs *l, const wh_event *event) {
    json_t *top = json_array(), *entry = describe(l, event->token);
    for (int i = 0; top && i < event->top_count; i++)
        top = unless_failed(json_array_append_new(top, describe(l, event->top[i])), top);
    return unless_failed(json_object_set_new(entry, "top_logprobs", top), entry);
}

/* ---- A completion's shape ---- */

/* Of two tokens with one spelling, the one that was put first stays. */
static json_t *put_once(const logprobs *l, json_t *map, wh_logprob token) {
    json_t *name = spell(l, token.id);
    const char *key = json_string_value(name);
    size_t length = json_string_length(name);
    if (!json_object_getn(map, key, length))
        map = unless_failed(json_object_setn_new(map, key, length, json_real(token.logprob)), map);
    json_decref(name);
    return map;
}

/* As OpenAI's, it holds the chosen token even if that is not among the likeliest. */
static json_t *completion_top(const logprobs *l, const wh_event *event) {
    json_t *map = json_object();
    for (int i = 0; i < event->top_count; i++) map = put_once(l, map, event->top[i]);
    return put_once(l, map, event->token);
}

/* ---- The lists ---- */

static bool append(logprobs *l, int index, json_t *item) {
    if (!l->lists[index]) l->lists[index] = evbuffer_new();
    struct evbuffer *list = l->lists[index];
    if (list && (evbuffer_get_length(list) == 0 || evbuffer_add(list, ",", 1) == 0))
        return json_text_append(list, item);
    json_decref(item);
    return false;
}

bool logprobs_add(logprobs *l, const wh_event *event, size_t offset) {
    if (l->chat) return append(l, CONTENT, chat_entry(l, event));
    return append(l, TOKENS, spell(l, event->token.id)) &&
           append(l, TOKEN_LOGPROBS, json_real(event->token.logprob)) &&
           append(l, TOP_LOGPROBS, completion_top(l, event)) &&
           append(l, TEXT_OFFSET, json_integer((json_int_t)offset));
}

bool logprobs_add_first(logprobs *l, int32_t id) {
    return append(l, TOKENS, spell(l, id)) && append(l, TOKEN_LOGPROBS, json_null()) &&
           append(l, TOP_LOGPROBS, json_null()) && append(l, TEXT_OFFSET, json_integer(0));
}

bool logprobs_flush(logprobs *l, struct evbuffer *output) {
    const char *const *names = l->chat ? chat_lists : completion_lists;
    for (int i = 0; names[i]; i++)
        if (evbuffer_add_printf(output, "%s\"%s\":[", i ? "]," : "{", names[i]) < 0 ||
            (l->lists[i] && evbuffer_add_buffer(output, l->lists[i]) != 0))
            return false;
    return evbuffer_add_printf(output, "]%s}", l->chat ? ",\"refusal\":null" : "") >= 0;
}

void logprobs_free(logprobs *l) {
    for (int i = 0; i < LOGPROBS_MAX_LISTS; i++)
        if (l->lists[i]) evbuffer_free(l->lists[i]);
}
