/* Spells tokens and writes their logprobs. */
#include "server/logprobs.h"

#include <stdlib.h>

#include "base/sizes.h"

enum { TOKENS, TOKEN_LOGPROBS, TOP_LOGPROBS, TEXT_OFFSET };

/* Without padding, since an answer may hold millions. */
typedef struct __attribute__((packed)) packed_logprob {
    int32_t id;
    double logprob;
} packed_logprob;

typedef struct logprob_row {
    uint32_t offset;
    int32_t top_count; /* -1 for a prompt's first token, which has no logprob */
    packed_logprob token, top[];
} logprob_row;

static const char *const completion_lists[] = {"tokens", "token_logprobs", "top_logprobs",
                                               "text_offset", NULL};
static const char *const chat_lists[] = {"content", NULL};

/* ---- Tokens ---- */

/* data is NULL if the tokenizer lacks the id. */
static wh_span bytes_of(const choice_logprobs *l, int32_t id) {
    wh_span bytes;
    bytes.data = wh_tokenizer_bytes(l->tokenizer, id, &bytes.length);
    return bytes;
}

/* Tokens are keys in a completion's top_logprobs, so those that are not text must stay distinct. */
static void put_token(const choice_logprobs *l, text_output *out, int32_t id) {
    wh_span bytes = bytes_of(l, id);
    if (!bytes.data) {
        output_printf(out, "\"token_id:%d\"", id);
    } else if (wh_utf8_valid_length(bytes) == bytes.length) {
        output_string(out, bytes.data, bytes.length);
    } else {
        output_put(out, "\"bytes:");
        for (size_t i = 0; i < bytes.length; i++)
            output_printf(out, "\\\\x%02x", (uint8_t)bytes.data[i]);
        output_put(out, "\"");
    }
}

/* ---- A chat's shape ---- */

/* Leaves the object open. */
static void put_description(const choice_logprobs *l, text_output *out, packed_logprob token) {
    wh_span bytes = bytes_of(l, token.id);
    output_put(out, "{\"token\":");
    put_token(l, out, token.id);
    output_put(out, ",\"logprob\":");
    output_real(out, token.logprob);
    output_put(out, bytes.data ? ",\"bytes\":" : ",\"bytes\":null");
    if (bytes.data) output_byte_list(out, bytes);
}

static void put_chat_item(const choice_logprobs *l, text_output *out, const logprob_row *r) {
    put_description(l, out, r->token);
    output_put(out, ",\"top_logprobs\":[");
    for (int i = 0; i < r->top_count; i++) {
        put_description(l, out, r->top[i]);
        output_put(out, i + 1 < r->top_count ? "}," : "}");
    }
    output_put(out, "]}");
}

/* ---- A completion's shape ---- */

static bool is_spelled_among(const choice_logprobs *l, int32_t id, const packed_logprob *tokens,
                             int count) {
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
static void put_completion_top(const choice_logprobs *l, text_output *out, const logprob_row *r) {
    for (int i = 0; i <= r->top_count; i++) {
        packed_logprob token = i < r->top_count ? r->top[i] : r->token;
        if (is_spelled_among(l, token.id, r->top, i)) continue;
        output_put(out, i ? "," : "{");
        put_token(l, out, token.id);
        output_put(out, ":");
        output_real(out, token.logprob);
    }
    output_put(out, "}");
}

static void put_completion_item(const choice_logprobs *l, text_output *out, const logprob_row *r) {
    if (l->list == TOKENS) put_token(l, out, r->token.id);
    else if (l->list == TEXT_OFFSET) output_number(out, r->offset, 10);
    else if (r->top_count < 0) output_put(out, "null");
    else if (l->list == TOKEN_LOGPROBS) output_real(out, r->token.logprob);
    else put_completion_top(l, out, r);
}

/* ---- The rows ---- */

static size_t row_bytes(const choice_logprobs *l) {
    return sizeof(logprob_row) + l->most_top * sizeof(packed_logprob);
}

static logprob_row *row_at(const choice_logprobs *l, int index) {
    return (logprob_row *)(l->rows + index * row_bytes(l));
}

bool logprobs_add(choice_logprobs *l, const wh_event *event, size_t offset) {
    if (l->count == l->room) {
        int room = (int)wh_min(wh_max(l->room + l->room / 2, l->prompt_tokens) + 1, l->most_tokens);
        char *rows = room > l->room ? reallocarray(l->rows, room, row_bytes(l)) : NULL;
        if (!rows) return false;
        l->rows = rows;
        l->room = room;
    }
    logprob_row *r = row_at(l, l->count++);
    *r = (logprob_row){offset, event->top_count, {event->token.id, event->token.logprob}};
    for (int i = 0; i < event->top_count; i++)
        r->top[i] = (packed_logprob){event->top[i].id, event->top[i].logprob};
    return true;
}

bool logprobs_write(choice_logprobs *l, text_output *out, size_t limit) {
    const char *const *names = l->chat ? chat_lists : completion_lists;
    for (; names[l->list]; l->list++, l->row = 0) {
        if (l->row == 0) output_printf(out, "%s\"%s\":[", l->list ? "]," : "{", names[l->list]);
        while (l->row < l->count) {
            if (l->row) output_put(out, ",");
            (l->chat ? put_chat_item : put_completion_item)(l, out, row_at(l, l->row));
            if (++l->row < l->count && output_length(out) >= limit) return false;
        }
    }
    logprobs_free(l);
    output_put(out, l->chat ? "],\"refusal\":null}" : "]}");
    return true;
}

size_t logprobs_bytes(const choice_logprobs *l) { return l->room * row_bytes(l); }

void logprobs_free(choice_logprobs *l) {
    free(l->rows);
    *l = (choice_logprobs){l->tokenizer, l->chat, l->most_top, l->most_tokens};
}
