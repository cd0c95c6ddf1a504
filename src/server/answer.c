/* A choice gathers text and logprobs until it is written: a stream's after each token, and a body's
 * once at the end. So the joined stream equals the body. */
#include "server/answer.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <time.h>

#include "base/memory.h"
#include "server/json_text.h"
#include "server/logprobs.h"

typedef struct choice {
    wh_list text;
    logprobs logprobs;
    const char *finish_reason;
    bool past_prompt, echo_due;
    size_t offset;      /* the characters before its next token, counted from the prompt's start */
    size_t echo_cursor; /* the same place in bytes, while that is within the prompt */
} choice;

struct answer {
    const service *service;
    const request *request;
    struct evbuffer *output; /* during answer_write */
    bool out_of_memory;

    char *head; /* what every chunk and body starts with, up to the [ of its choices */
    choice *choices;
    int choice_count, open_prompts;
    int64_t prompt_tokens, cached_tokens, completion_tokens;
    size_t generated;

    int due, due_end; /* the range of choices that are ready to be written */
    bool opened, midway, written;
};

/* ---- Writing ---- */

__attribute__((format(printf, 2, 3))) static void put(answer *a, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    a->out_of_memory |= evbuffer_add_vprintf(a->output, format, arguments) < 0;
    va_end(arguments);
}

static const prompt *prompt_of(const answer *a, int index) {
    return &a->request->prompts[index / a->request->common.choices];
}

static const char *chunk_end(const answer *a) {
    return a->request->include_usage ? "],\"usage\":null}\n\n" : "]}\n\n";
}

/* Up to its logprobs. In a stream, each choice is a chunk of its own. */
static void open_choice(answer *a, int index) {
    const request *r = a->request;
    choice *c = &a->choices[index];
    put(a, "%s%s{\"index\":%d,%s\"", r->stream ? "data: " : "", r->stream || !index ? a->head : ",",
        index,
        !r->chat    ? "\"text\":"
        : r->stream ? "\"delta\":{\"content\":"
                    : "\"message\":{\"role\":\"assistant\",\"refusal\":null,\"content\":");
    if (c->echo_due)
        a->out_of_memory |= !json_text_letters(a->output, wh_list_span(&prompt_of(a, index)->text));
    a->out_of_memory |= !json_text_letters(a->output, wh_list_span(&c->text));
    c->echo_due = false;
    c->text.bytes = 0;
    put(a, "\"%s,\"logprobs\":%s", r->chat ? "}" : "", r->common.logprobs ? "" : "null");
}

static void close_choice(answer *a, const choice *c) {
    const char *end = a->request->stream ? chunk_end(a) : "";
    if (c->finish_reason) put(a, ",\"finish_reason\":\"%s\"}%s", c->finish_reason, end);
    else put(a, ",\"finish_reason\":null}%s", end);
}

static void put_due_choice(answer *a, size_t limit) {
    choice *c = &a->choices[a->due];
    if (!a->midway) open_choice(a, a->due);
    if (a->request->common.logprobs)
        a->out_of_memory |= !logprobs_write(&c->logprobs, a->output, limit, &a->midway);
    if (a->midway) return;
    close_choice(a, c);
    a->due++;
}

static void put_role_chunk(answer *a, int index) {
    put(a,
        "data: %s{\"index\":%d,\"delta\":{\"role\":\"assistant\",\"content\":\"\"},"
        "\"logprobs\":null,\"finish_reason\":null}%s",
        a->head, index, chunk_end(a));
}

/* The end of a body, or of a stream's last chunk, which has no choices. */
static void put_usage(answer *a) {
    put(a,
        "],\"usage\":{\"prompt_tokens\":%" PRId64 ",\"completion_tokens\":%" PRId64
        ",\"total_tokens\":%" PRId64 ",\"prompt_tokens_details\":{\"cached_tokens\":%" PRId64 "}}}",
        a->prompt_tokens, a->completion_tokens, a->prompt_tokens + a->completion_tokens,
        a->cached_tokens);
}

static void put_ending(answer *a) {
    if (!a->request->stream) {
        put_usage(a);
        return;
    }
    if (a->request->include_usage) {
        put(a, "data: %s", a->head);
        put_usage(a);
        put(a, "\n\n");
    }
    put(a, "data: [DONE]\n\n");
}

static wh_status status_of(const answer *a) {
    return a->out_of_memory ? WH_FAIL(WH_NO_MEMORY, "out of memory for the answer") : WH_OK;
}

wh_status answer_write(answer *a, struct evbuffer *output, size_t limit) {
    a->output = output;
    if (!a->opened && a->request->chat && a->request->stream)
        for (int i = 0; i < a->choice_count; i++) put_role_chunk(a, i);
    a->opened = true;
    while (a->due < a->due_end && evbuffer_get_length(output) < limit && !a->out_of_memory)
        put_due_choice(a, limit);
    if (a->due == a->due_end && a->open_prompts == 0 && !a->written) {
        put_ending(a);
        a->written = true;
    }
    return status_of(a);
}

bool answer_is_midway(const answer *a) { return a->midway; }

bool answer_is_written(const answer *a) { return a->written; }

/* ---- Offsets ---- */

static size_t count_characters(wh_span text) {
    size_t count = 0;
    for (size_t i = 0; i < text.length; i++) count += (text.data[i] & 0xC0) != 0x80;
    return count;
}

static wh_span token_bytes(const answer *a, int32_t id) {
    size_t length;
    const char *bytes = wh_tokenizer_bytes(a->service->tokenizer, id, &length);
    return bytes ? (wh_span){bytes, length} : (wh_span){"", 0};
}

/* Moves past a prompt's token, and gives its offset. A token that the text lacks, such as BOS or a
 * normalised letter, takes no room in it, and nor does a space that the tokenizer put in front. Up
 * to `reach` bytes that no token spells are skipped. */
static size_t pass_prompt_token(answer *a, int index, int32_t id, size_t reach) {
    choice *c = &a->choices[index];
    wh_span text = wh_list_span(&prompt_of(a, index)->text), token = token_bytes(a, id);
    wh_span rest = wh_span_slice(text, c->echo_cursor, text.length);
    if (!wh_span_starts_with(rest, token) && token.data[0] == ' ' &&
        wh_span_starts_with(rest, wh_span_slice(token, 1, token.length)))
        token = wh_span_slice(token, 1, token.length);
    size_t searched = rest.length < reach + token.length ? rest.length : reach + token.length;
    const char *found = memmem(rest.data, searched, token.data, token.length);
    if (!found) return c->offset;
    size_t start = c->offset + count_characters((wh_span){rest.data, found - rest.data});
    c->echo_cursor = found + token.length - text.data;
    c->offset = start + count_characters(token);
    return start;
}

/* ---- Events ---- */

static void make_due(answer *a, int first, int end) {
    a->due = first;
    a->due_end = end;
}

static void take_prompt_token(answer *a, int index, const wh_event *event) {
    enum { REACH = 256 };
    size_t offset = pass_prompt_token(a, index, event->token.id, REACH);
    a->out_of_memory |= !logprobs_add(&a->choices[index].logprobs, event, offset);
}

static void pass_prompt(answer *a, int index) {
    choice *c = &a->choices[index];
    if (c->past_prompt) return;
    c->past_prompt = true;
    wh_span text = wh_list_span(&prompt_of(a, index)->text);
    if (a->request->common.logprobs) c->offset = count_characters(text);
    c->echo_due = a->request->echo && text.length;
}

static void take_token(answer *a, int index, const wh_event *event) {
    choice *c = &a->choices[index];
    pass_prompt(a, index);
    a->out_of_memory |= wh_list_append(&c->text, event->text, event->text_bytes) != WH_OK;
    bool scored = a->request->common.logprobs && event->finish != WH_FINISH_STOP_ID;
    if (scored) {
        a->out_of_memory |= !logprobs_add(&c->logprobs, event, c->offset);
        if (!request_hides_token(a->request, a->service, event->token.id))
            c->offset += count_characters(token_bytes(a, event->token.id));
    }
    bool stopped = event->finish == WH_FINISH_STOP_ID || event->finish == WH_FINISH_STOP_STRING;
    if (event->finish) c->finish_reason = stopped ? "stop" : "length";
    bool has_news = c->text.bytes || c->echo_due || scored || event->finish;
    if (a->request->stream && has_news) make_due(a, index, index + 1);
    a->generated++;
}

static void end_without_tokens(answer *a, int first, int end) {
    for (int i = first; i < end; i++) {
        pass_prompt(a, i);
        a->choices[i].finish_reason = "length";
    }
    if (a->request->stream) make_due(a, first, end);
}

static void end_prompt(answer *a, wh_request_usage usage) {
    a->prompt_tokens += usage.prompt_tokens;
    a->cached_tokens += usage.cached_tokens;
    a->completion_tokens += usage.generated_tokens;
    if (--a->open_prompts == 0 && !a->request->stream) make_due(a, 0, a->choice_count);
}

wh_status answer_take(answer *a, int index, const wh_event *event, wh_request_usage usage) {
    const wh_request_desc *desc = &a->request->common;
    int first = index * desc->choices, end = first + desc->choices;
    if (event->kind == WH_EVENT_TOKEN) {
        take_token(a, first + event->choice, event);
    } else if (event->kind == WH_EVENT_PROMPT) {
        for (int i = first; i < end; i++) take_prompt_token(a, i, event);
    } else {
        if (desc->prompt_only) end_without_tokens(a, first, end);
        end_prompt(a, usage);
    }
    return status_of(a);
}

size_t answer_bytes(const answer *a) {
    size_t bytes = 0;
    for (const choice *c = a->choices; c < a->choices + a->choice_count; c++)
        bytes += sizeof *c + c->text.capacity + logprobs_bytes(&c->logprobs);
    return bytes;
}

size_t answer_generated(const answer *a) { return a->generated; }

/* ---- Starting ---- */

static char *format_head(const service *s, const request *r) {
    uint64_t id[2] = {0};
    if (getrandom(id, sizeof id, 0) < 0) return NULL;
    const char *object = !r->chat    ? "text_completion"
                         : r->stream ? "chat.completion.chunk"
                                     : "chat.completion";
    json_t *name =
        json_sprintf("%scmpl-%016" PRIx64 "%016" PRIx64, r->chat ? "chat" : "", id[0], id[1]);
    json_t *empty = json_pack("{so ss sI ss s[]}", "id", name, "object", object, "created",
                              (json_int_t)time(NULL), "model", s->name, "choices");
    char *head = json_dumps(empty, JSON_COMPACT);
    json_decref(empty);
    if (head) head[strlen(head) - strlen("]}")] = '\0';
    return head;
}

static void start_choice(answer *a, int index) {
    const request *r = a->request;
    choice *c = &a->choices[index];
    wh_request_desc desc = request_describe(r, a->service, index / r->common.choices);
    int most = desc.max_tokens + (desc.prompt_logprobs ? desc.prompt.count : 0);
    c->logprobs = (logprobs){a->service->tokenizer, r->chat, desc.top_logprobs, most};
    if (!r->common.prompt_logprobs) return;
    int32_t first = prompt_of(a, index)->ids[0];
    a->out_of_memory |= !logprobs_add_first(&c->logprobs, first);
    pass_prompt_token(a, index, first, 0);
}

wh_status answer_create(const service *s, const request *r, answer **created) {
    answer *a = wh_calloc(1, sizeof *a, "the answer");
    if (!a) return WH_NO_MEMORY;
    *a = (answer){s, r, .head = format_head(s, r), .open_prompts = r->prompt_count};
    int count = r->prompt_count * r->common.choices;
    a->choices = calloc(count, sizeof *a->choices);
    a->out_of_memory = !a->head || !a->choices;
    while (a->choice_count < count && !a->out_of_memory) start_choice(a, a->choice_count++);
    wh_status status = status_of(a);
    if (status == WH_OK) *created = a;
    else answer_destroy(a);
    return status;
}

void answer_destroy(answer *a) {
    if (!a) return;
    for (int i = 0; i < a->choice_count; i++) {
        free(a->choices[i].text.data);
        logprobs_free(&a->choices[i].logprobs);
    }
    free(a->choices);
    free(a->head);
    free(a);
}
