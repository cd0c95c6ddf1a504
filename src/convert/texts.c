/* Cuts windows from the user's texts, and has the model write the ones that are missing. */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "convert/steps.h"
#include "engine/random.h"
#include "model/model.h"
#include "writehead/engine.h"

enum {
    LEAST_TOKENS = 16,        /* in a user's text */
    REPORT_TOKENS = 2048,     /* that are held out or sampled */
    MOST_GIVEN_TOKENS = 8192, /* that the report scores of a text of its own */
    SAMPLED_REPORT_WINDOWS = 4,
    TOKENS_PER_FIRST_TOKEN = 32,
    REPORT_SEED = 1,
    CALIBRATION_SEED = 2,
};

/* Adds windows[count] of one length, whose ids the caller then writes at *ids. */
static wh_status add_windows(wh_corpus *c, int count, int length, int32_t **ids) {
    int64_t tokens = c->tokens + (int64_t)count * length;
    int32_t *lengths = reallocarray(c->lengths, c->count + count, sizeof *lengths);
    if (lengths) c->lengths = lengths;
    int32_t *all = lengths ? reallocarray(c->ids, tokens, sizeof *all) : NULL;
    if (!all) return WH_FAIL(WH_NO_MEMORY, "out of memory for %lld tokens", (long long)tokens);
    for (int i = 0; i < count; i++) c->lengths[c->count++] = length;
    *ids = all + c->tokens;
    c->ids = all;
    c->tokens = tokens;
    return WH_OK;
}

/* ---- From text ---- */

static wh_status encode(const wh_texts *t, const char *text, size_t length, bool special,
                        int32_t **ids, size_t *count) {
    WH_TRY(wh_tokenizer_encode(t->tokenizer, text, length, special, ids, count));
    return wh_model_check_ids(t->model, "the text", *ids, *count);
}

static wh_status find_start_id(wh_texts *t) {
    int32_t *ids = NULL;
    size_t count = 0;
    wh_status status = t->tokenizer ? encode(t, "", 0, true, &ids, &count) : WH_OK;
    t->start_id = status == WH_OK && count > 0 ? ids[0] : -1;
    free(ids);
    return status;
}

static const char *character_start(const char *text, size_t at) {
    while (at > 0 && (text[at] & 0xC0) == 0x80) at--;
    return text + at;
}

/* A text's ids, without special ones. Of a text with far more than `wanted`, only evenly spaced
 * pieces are encoded. The caller frees *ids, even after a failure. */
static wh_status encode_pieces(const wh_texts *t, wh_named_text named, int64_t wanted,
                               int32_t **ids, size_t *count) {
    enum { PIECE_BYTES = 64 << 10, PIECE_TOKENS = 1024 }; /* the least that one will give */
    const char *text = named.text;
    size_t length = strlen(text), pieces = wh_ceil_div(wanted, PIECE_TOKENS);
    char *thinned = NULL;
    if (length > pieces * PIECE_BYTES) {
        thinned = wh_calloc(pieces, PIECE_BYTES + 4, "the text");
        if (!thinned) return WH_NO_MEMORY;
        char *end = thinned;
        for (size_t i = 0, step = length / pieces; i < pieces; i++) {
            const char *from = character_start(text, i * step);
            size_t bytes = character_start(from, PIECE_BYTES) - from;
            end = mempcpy(end, from, bytes);
        }
        text = thinned;
        length = end - thinned;
    }
    wh_status status = encode(t, text, length, false, ids, count);
    free(thinned);
    if (status != WH_OK) return WH_FAIL(status, "%s: %s", named.name, wh_last_error());
    if (*count >= LEAST_TOKENS) return WH_OK;
    return WH_FAIL(WH_INVALID,
                   "%s has %zu tokens, and needs at least %d; give a longer text, or none",
                   named.name, *count, LEAST_TOKENS);
}

/* Adds ids[count] in windows, which are spaced evenly if there are more than `wanted` tokens. */
static wh_status add_text(const wh_texts *t, wh_corpus *corpus, const int32_t *ids, int64_t count,
                          int64_t wanted) {
    int window = t->desc->context, lead = t->start_id >= 0, body = window - lead;
    int64_t windows = wh_min(wh_ceil_div(count, body), wh_ceil_div(wanted, window));
    for (int64_t i = 0; i < windows; i++) {
        int64_t first = wh_max(i * body, i * (count / windows)),
                taken = wh_min(body, count - first);
        int32_t *to;
        WH_TRY(add_windows(corpus, 1, lead + (int)taken, &to));
        to[0] = t->start_id;
        memcpy(to + lead, ids + first, taken * sizeof *to);
    }
    return WH_OK;
}

static wh_status read_evaluation(wh_texts *t, int32_t **ids) {
    size_t count;
    t->report->text = WH_REPORT_GIVEN;
    WH_TRY(encode_pieces(t, t->desc->evaluation, MOST_GIVEN_TOKENS, ids, &count));
    return add_text(t, &t->evaluation, *ids, (int64_t)count, MOST_GIVEN_TOKENS);
}

static wh_status read_calibration(wh_texts *t, int32_t **ids) {
    wh_named_text calibration = t->desc->calibration, evaluation = t->desc->evaluation;
    if (evaluation.text &&
        (strstr(calibration.text, evaluation.text) || strstr(evaluation.text, calibration.text)) &&
        calibration.text[0])
        return WH_FAIL(WH_INVALID,
                       "%s and %s hold the same text, which would flatter the result; without an "
                       "evaluation text, the end of the calibration text is kept apart for that",
                       calibration.name, evaluation.name);
    /* The pieces of a long text do not depend on desc->tokens, so every method scores the same. */
    enum { MOST_TOKENS = 1 << 17 };
    size_t count;
    WH_TRY(encode_pieces(t, calibration, wh_max(t->desc->tokens, MOST_TOKENS), ids, &count));
    int64_t held = evaluation.text ? 0 : wh_min(REPORT_TOKENS, (int64_t)count / 4);
    if (held) t->report->text = WH_REPORT_HELD_OUT;
    WH_TRY(add_text(t, &t->evaluation, *ids + count - held, held, held));
    WH_TRY(add_text(t, &t->calibration, *ids, (int64_t)count - held, t->desc->tokens));
    t->report->given_tokens = t->calibration.tokens;
    return WH_OK;
}

wh_status wh_texts_read(wh_texts *t) {
    int32_t *evaluation = NULL, *calibration = NULL;
    wh_status status = find_start_id(t);
    if (status == WH_OK && t->desc->evaluation.text) status = read_evaluation(t, &evaluation);
    if (status == WH_OK && t->desc->calibration.text) status = read_calibration(t, &calibration);
    free(evaluation);
    free(calibration);
    return status;
}

/* ---- From the model ---- */

typedef struct sampled_text {
    const wh_texts *texts;
    int count, window;
    int32_t *ids;   /* [count][window] */
    int32_t **ends; /* [count]: where each window's next token goes */
    int64_t left;   /* tokens to come */
    wh_engine *engine;
} sampled_text;

/* The cache is int8, and smaller than the weights unless they are tiny. */
static wh_status start_engine(sampled_text *s) {
    enum { MOST_RUNNING = 32, LEAST_BYTES = 64 << 20 };
    const wh_model *model = s->texts->model;
    wh_cache_desc cache;
    wh_cache_size size;
    WH_TRY(wh_model_describe_cache(model, WH_INT8, WH_INT8, &cache));
    WH_TRY(wh_cache_measure(&cache, s->window + WH_PAGE_TOKENS, 0, &size));
    int64_t room = wh_max((int64_t)model->info.weight_bytes / 2, LEAST_BYTES);
    int64_t running = wh_max(1, wh_min(room / (int64_t)size.peak_bytes, MOST_RUNNING));
    running = wh_ceil_div(s->count, wh_ceil_div(s->count, running)); /* in even rounds */
    wh_engine_desc desc = {
        .model = model,
        .tokenizer = s->texts->tokenizer,
        .kv_type = WH_INT8,
        .context = s->window,
        .max_running = (int)running,
        .threads = s->texts->desc->threads,
    };
    return wh_engine_create(&desc, &s->engine);
}

/* The prompt's token is from the vocabulary's first eighth, where the commonest ones are. */
static wh_status submit(sampled_text *s, int index, uint64_t *random) {
    int32_t *start = s->ids + (int64_t)index * s->window, *end = start;
    if (s->texts->start_id >= 0) *end++ = s->texts->start_id;
    int common = (s->texts->model->info.vocabulary + 7) / 8;
    if (end - start < s->window - 1) *end++ = (int32_t)(wh_random_bits(random) % common);
    s->ends[index] = end;
    wh_request_desc desc = {
        .prompt = {start, (int)(end - start)},
        .max_tokens = s->window - (int)(end - start),
        .sampling = {.temperature = 1, .seed = wh_random_bits(random)},
        .ignore_eos = true,
        .user = &s->ends[index],
    };
    s->left += desc.max_tokens;
    return wh_engine_submit(s->engine, &desc, &(wh_request *){NULL});
}

static wh_status sample(sampled_text *s, uint64_t seed) {
    wh_stage_progress progress = s->texts->desc->progress;
    WH_TRY(start_engine(s));
    for (int i = 0; i < s->count; i++) WH_TRY(submit(s, i, &seed));
    for (int64_t total = s->left; s->left > 0;) {
        WH_TRY(wh_engine_step(s->engine));
        for (wh_event event; wh_engine_next_event(s->engine, &event);) {
            if (event.kind == WH_EVENT_END && event.status != WH_OK)
                return WH_FAIL(event.status, "%s", event.error);
            if (event.kind != WH_EVENT_TOKEN) continue;
            int32_t **end = event.user;
            *(*end)++ = event.token.id;
            s->left--;
        }
        progress.show(progress.context, "sampling text", total - s->left, total);
    }
    return WH_OK;
}

/* Adds `count` windows that the model writes, each from a random token. They depend only on the
 * model and the seed. */
static wh_status add_samples(const wh_texts *t, wh_corpus *corpus, int count, int window,
                             uint64_t seed) {
    if (count == 0) return WH_OK;
    sampled_text s = {t, count, window};
    WH_TRY(add_windows(corpus, count, window, &s.ids));
    s.ends = wh_calloc(count, sizeof *s.ends, "the sampled text");
    wh_status status = s.ends ? sample(&s, seed) : WH_NO_MEMORY;
    wh_engine_destroy(s.engine);
    free(s.ends);
    return status;
}

/* Adds windows of one token. Most heads put much of their attention on a text's first token, so a
 * fit needs more examples of one than long windows give. Users' texts may open with a start token,
 * a common token or a rare one. */
static wh_status add_first_tokens(const wh_texts *t, wh_corpus *corpus) {
    const wh_model_info *info = &t->model->info;
    int32_t start = t->start_id >= 0 ? t->start_id : info->start_id, *ids;
    int64_t earlier = corpus->tokens;
    int count = (int)wh_ceil_div(earlier, TOKENS_PER_FIRST_TOKEN), vocabulary = info->vocabulary;
    WH_TRY(add_windows(corpus, count, 1, &ids));
    uint64_t random = 0;
    for (int i = 0; i < count; i++) {
        uint64_t bits = wh_random_bits(&random);
        if (i % 16 == 0 && start >= 0 && start < vocabulary) ids[i] = start;
        else ids[i] = i % 3 ? corpus->ids[bits % earlier] : (int32_t)(bits % vocabulary);
    }
    return WH_OK;
}

wh_status wh_texts_complete(wh_texts *t) {
    const wh_conversion_desc *d = t->desc;
    wh_conversion_report *report = t->report;
    int window = (int)wh_min(d->context, REPORT_TOKENS / SAMPLED_REPORT_WINDOWS);
    if (report->text == WH_REPORT_SAMPLED)
        WH_TRY(add_samples(t, &t->evaluation, SAMPLED_REPORT_WINDOWS, window, REPORT_SEED));
    report->scored_tokens = wh_predicted_tokens(&t->evaluation);
    report->decode_context = t->evaluation.lengths[0];
    if (d->tokens == 0) return WH_OK;
    int windows = (int)wh_ceil_div(wh_max(0, d->tokens - report->given_tokens), d->context);
    WH_TRY(add_samples(t, &t->calibration, windows, d->context, CALIBRATION_SEED));
    report->sampled_tokens = t->calibration.tokens - report->given_tokens;
    return add_first_tokens(t, &t->calibration);
}

void wh_texts_free(wh_texts *t) {
    free(t->calibration.lengths);
    free(t->calibration.ids);
    free(t->evaluation.lengths);
    free(t->evaluation.ids);
}
