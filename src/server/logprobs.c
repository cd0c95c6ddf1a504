/* Spells tokens and writes their logprobs. */
#include "server/logprobs.h"

#include "server/json_text.h"
#include "text/utf8.h"

enum { TOKENS, TOKEN_LOGPROBS, TOP_LOGPROBS, TEXT_OFFSET, CONTENT = 0 };

static const char *const completion_lists[] = {"tokens", "token_logprobs", "top_logprobs",
                                               "text_offset", NULL};
static const char *const chat_lists[] = {"content", NULL};

/* ---- Tokens ---- */

/* data is NULL if the tokenizer lacks the id. */
static wh_span bytes_of(const logprobs *l, int32_t id) {
    wh_span bytes;
    bytes.data = wh_tokenizer_bytes(l->tokenizer, id, &bytes.length);
    return bytes;
}

/* Tokens are keys in a completion's top_logprobs, so those that are not text must stay distinct. */
static bool put_token(const logprobs *l, struct evbuffer *out, int32_t id) {
    wh_span bytes = bytes_of(l, id);
    if (!bytes.data) return evbuffer_add_printf(out, "\"token_id:%d\"", id) >= 0;
    if (wh_utf8_valid_length(bytes) == bytes.length) return json_text_string(out, bytes);
    bool written = json_text_put(out, "\"bytes:");
    for (size_t i = 0; written && i < bytes.length; i++)
        written = evbuffer_add_printf(out, "\\\\x%02x", (uint8_t)bytes.data[i]) >= 0;
    return written && json_text_put(out, "\"");
}

/* ---- A chat's shape ---- */

/* Leaves the object open. */
static bool put_description(const logprobs *l, struct evbuffer *out, wh_logprob token) {
    wh_span bytes = bytes_of(l, token.id);
    return json_text_put(out, "{\"token\":") && put_token(l, out, token.id) &&
           json_text_put(out, ",\"logprob\":") && json_text_real(out, token.logprob) &&
           json_text_put(out, ",\"bytes\":") &&
           (bytes.data ? json_text_bytes(out, bytes) : json_text_put(out, "null"));
}

static bool put_chat_entry(const logprobs *l, struct evbuffer *out, const wh_event *event) {
    bool written =
        put_description(l, out, event->token) && json_text_put(out, ",\"top_logprobs\":[");
    for (int i = 0; written && i < event->top_count; i++)
        written = put_description(l, out, event->top[i]) &&
                  json_text_put(out, i + 1 < event->top_count ? "}," : "}");
    return written && json_text_put(out, "]}");
}

/* ---- A completion's shape ---- */

static bool is_spelled_among(const logprobs *l, int32_t id, const wh_logprob *tokens, int count) {
    wh_span bytes = bytes_of(l, id);
    for (int i = 0; i < count; i++) {
        wh_span other = bytes_of(l, tokens[i].id);
        if (tokens[i].id == id || (bytes.data && other.data && other.length == bytes.length &&
                                   wh_span_starts_with(other, bytes)))
            return true;
    }
    return false;
}

/* As OpenAI's, it holds the chosen token even if that is not among the likeliest. Of two tokens
 * with one spelling, the likelier stays. */
static bool put_completion_top(const logprobs *l, struct evbuffer *out, const wh_event *event) {
    bool written = true;
    for (int i = 0; written && i <= event->top_count; i++) {
        wh_logprob token = i < event->top_count ? event->top[i] : event->token;
        if (is_spelled_among(l, token.id, event->top, i)) continue;
        written = json_text_put(out, i ? "," : "{") && put_token(l, out, token.id) &&
                  json_text_put(out, ":") && json_text_real(out, token.logprob);
    }
    return written && json_text_put(out, "}");
}

/* ---- The lists ---- */

static const char *const *list_names(const logprobs *l) {
    return l->chat ? chat_lists : completion_lists;
}

/* Readies each list for its next item. */
static bool start_items(logprobs *l) {
    for (int i = 0; list_names(l)[i]; i++) {
        if (!l->lists[i]) l->lists[i] = evbuffer_new();
        if (!l->lists[i]) return false;
        if (evbuffer_get_length(l->lists[i]) && !json_text_put(l->lists[i], ",")) return false;
    }
    return true;
}

bool logprobs_add(logprobs *l, const wh_event *event, size_t offset) {
    if (!start_items(l)) return false;
    if (l->chat) return put_chat_entry(l, l->lists[CONTENT], event);
    return put_token(l, l->lists[TOKENS], event->token.id) &&
           json_text_real(l->lists[TOKEN_LOGPROBS], event->token.logprob) &&
           put_completion_top(l, l->lists[TOP_LOGPROBS], event) &&
           evbuffer_add_printf(l->lists[TEXT_OFFSET], "%zu", offset) >= 0;
}

bool logprobs_add_first(logprobs *l, int32_t id) {
    return start_items(l) && put_token(l, l->lists[TOKENS], id) &&
           json_text_put(l->lists[TOKEN_LOGPROBS], "null") &&
           json_text_put(l->lists[TOP_LOGPROBS], "null") &&
           json_text_put(l->lists[TEXT_OFFSET], "0");
}

bool logprobs_flush(logprobs *l, struct evbuffer *output) {
    const char *const *names = list_names(l);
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
