/* Spells tokens and writes their logprobs. */
#include "server/logprobs.h"

#include <stdlib.h>

#include "base/sizes.h"
#include "server/json_text.h"
#include "tokenizer/text.h"

enum { TOKENS, TOKEN_LOGPROBS, TOP_LOGPROBS, TEXT_OFFSET };

/* Without padding, since an answer may hold millions. */
typedef struct __attribute__((packed)) score {
    int32_t id;
    double logprob;
} score;

typedef struct row {
    uint32_t offset;
    int32_t top_count; /* -1 for a prompt's first token, which has no logprob */
    score token, top[];
} row;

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
static bool put_description(const logprobs *l, struct evbuffer *out, score token) {
    wh_span bytes = bytes_of(l, token.id);
    return json_text_put(out, "{\"token\":") && put_token(l, out, token.id) &&
           json_text_put(out, ",\"logprob\":") && json_text_real(out, token.logprob) &&
           json_text_put(out, ",\"bytes\":") &&
           (bytes.data ? json_text_bytes(out, bytes) : json_text_put(out, "null"));
}

static bool put_chat_entry(const logprobs *l, struct evbuffer *out, const row *r) {
    bool written = put_description(l, out, r->token) && json_text_put(out, ",\"top_logprobs\":[");
    for (int i = 0; written && i < r->top_count; i++)
        written = put_description(l, out, r->top[i]) &&
                  json_text_put(out, i + 1 < r->top_count ? "}," : "}");
    return written && json_text_put(out, "]}");
}

/* ---- A completion's shape ---- */

static bool is_spelled_among(const logprobs *l, int32_t id, const score *tokens, int count) {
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
static bool put_completion_top(const logprobs *l, struct evbuffer *out, const row *r) {
    bool written = true;
    for (int i = 0; written && i <= r->top_count; i++) {
        score token = i < r->top_count ? r->top[i] : r->token;
        if (is_spelled_among(l, token.id, r->top, i)) continue;
        written = json_text_put(out, i ? "," : "{") && put_token(l, out, token.id) &&
                  json_text_put(out, ":") && json_text_real(out, token.logprob);
    }
    return written && json_text_put(out, "}");
}

static bool put_completion_item(const logprobs *l, struct evbuffer *out, const row *r) {
    if (l->list == TOKENS) return put_token(l, out, r->token.id);
    if (l->list == TEXT_OFFSET) return evbuffer_add_printf(out, "%u", r->offset) >= 0;
    if (r->top_count < 0) return json_text_put(out, "null");
    if (l->list == TOKEN_LOGPROBS) return json_text_real(out, r->token.logprob);
    return put_completion_top(l, out, r);
}

/* ---- The rows ---- */

static size_t row_bytes(const logprobs *l) { return sizeof(row) + l->most_top * sizeof(score); }

static row *row_at(const logprobs *l, int index) { return (row *)(l->rows + index * row_bytes(l)); }

static row *add_row(logprobs *l, row start) {
    if (l->count == l->room) {
        int room = (int)wh_min(l->room + l->room / 2 + 1, l->most_tokens);
        char *rows = room > l->room ? reallocarray(l->rows, room, row_bytes(l)) : NULL;
        if (!rows) return NULL;
        l->rows = rows;
        l->room = room;
    }
    row *added = row_at(l, l->count++);
    *added = start;
    return added;
}

bool logprobs_add(logprobs *l, const wh_event *event, size_t offset) {
    row *r = add_row(l, (row){offset, event->top_count, {event->token.id, event->token.logprob}});
    for (int i = 0; r && i < event->top_count; i++)
        r->top[i] = (score){event->top[i].id, event->top[i].logprob};
    return r != NULL;
}

bool logprobs_add_first(logprobs *l, int32_t id) { return add_row(l, (row){0, -1, {id}}) != NULL; }

static bool put_item(const logprobs *l, struct evbuffer *out) {
    if (l->row && !json_text_put(out, ",")) return false;
    return (l->chat ? put_chat_entry : put_completion_item)(l, out, row_at(l, l->row));
}

bool logprobs_write(logprobs *l, struct evbuffer *output, size_t limit, bool *midway) {
    const char *const *names = l->chat ? chat_lists : completion_lists;
    for (*midway = true; names[l->list]; l->list++, l->row = 0) {
        if (l->row == 0 &&
            evbuffer_add_printf(output, "%s\"%s\":[", l->list ? "]," : "{", names[l->list]) < 0)
            return false;
        while (l->row < l->count) {
            if (!put_item(l, output)) return false;
            if (++l->row < l->count && evbuffer_get_length(output) >= limit) return true;
        }
    }
    *midway = false;
    logprobs_free(l);
    return json_text_put(output, l->chat ? "],\"refusal\":null}" : "]}");
}

size_t logprobs_bytes(const logprobs *l) { return l->room * row_bytes(l); }

void logprobs_free(logprobs *l) {
    free(l->rows);
    *l = (logprobs){l->tokenizer, l->chat, l->most_top, l->most_tokens};
}
