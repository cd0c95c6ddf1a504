/* Cuts windows from a text, or has the model write them. */
#include "convert/corpus.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/sizes.h"
#include "engine/random.h"
#include "model/model.h"
#include "writehead/engine.h"

void wh_corpus_free(wh_corpus *corpus) {
    free(corpus->lengths);
    free(corpus->ids);
}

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

static int vocabulary_of(const wh_corpus_source *source) {
    return wh_model_get_info(source->model)->vocabulary;
}

/* ---- From text ---- */

static wh_status encode(const wh_corpus_source *source, const char *text, size_t length,
                        bool special, int32_t **ids, size_t *count) {
    WH_TRY(wh_tokenizer_encode(source->tokenizer, text, length, special, ids, count));
    return wh_model_check_ids(source->model, "the text", *ids, *count);
}

wh_status wh_corpus_find_start(wh_corpus_source *source) {
    source->start_id = -1;
    if (!source->tokenizer) return WH_OK;
    int32_t *ids = NULL;
    size_t count = 0;
    wh_status status = encode(source, "", 0, true, &ids, &count);
    if (status == WH_OK && count > 0) source->start_id = ids[0];
    free(ids);
    return status;
}

static const char *character_start(const char *text, size_t at) {
    while (at > 0 && (text[at] & 0xC0) == 0x80) at--;
    return text + at;
}

wh_status wh_corpus_encode(const wh_corpus_source *source, const char *text, int64_t wanted,
                           int32_t **ids, int64_t *count) {
    enum { PIECE_BYTES = 64 << 10, PIECE_TOKENS = 1024 }; /* the least that one will give */
    size_t length = strlen(text), pieces = wh_ceil_div(wanted, PIECE_TOKENS), found = 0;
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
    wh_status status = encode(source, text, length, false, ids, &found);
    *count = (int64_t)found;
    free(thinned);
    return status;
}

wh_status wh_corpus_cut(wh_corpus *corpus, const wh_corpus_source *source, const int32_t *ids,
                        int64_t count, int window, int64_t wanted) {
    int lead = source->start_id >= 0, body = window - lead;
    int64_t windows = wh_min(wh_ceil_div(count, body), wh_ceil_div(wanted, window));
    for (int64_t i = 0; i < windows; i++) {
        int64_t first = wh_max(i * body, i * (count / windows)),
                taken = wh_min(body, count - first);
        int32_t *to;
        WH_TRY(add_windows(corpus, 1, lead + (int)taken, &to));
        to[0] = source->start_id;
        memcpy(to + lead, ids + first, taken * sizeof *to);
    }
    return WH_OK;
}

/* ---- From the model ---- */

typedef struct sampling {
    const wh_corpus_source *source;
    int count, window;
    int32_t *ids;   /* [count][window] */
    int32_t **ends; /* [count]: where each window's next token goes */
    int64_t left;   /* tokens to come */
    wh_engine *engine;
} sampling;

/* The cache is int8, and smaller than the weights unless they are tiny. */
static wh_status start_engine(sampling *s) {
    enum { MOST_RUNNING = 32, LEAST_BYTES = 64 << 20 };
    const wh_model *model = s->source->model;
    wh_cache_desc cache;
    wh_cache_size size;
    WH_TRY(wh_model_describe_cache(model, WH_INT8, WH_INT8, &cache));
    WH_TRY(wh_cache_measure(&cache, s->window + WH_PAGE_TOKENS, 0, &size));
    int64_t room = wh_max((int64_t)wh_model_get_info(model)->weight_bytes / 2, LEAST_BYTES);
    int64_t running = wh_max(1, wh_min(room / (int64_t)size.peak_bytes, MOST_RUNNING));
    running = wh_ceil_div(s->count, wh_ceil_div(s->count, running)); /* in even rounds */
    wh_engine_desc desc = {
        .model = model,
        .tokenizer = s->source->tokenizer,
        .kv_type = WH_INT8,
        .context = s->window,
        .max_running = (int)running,
        .threads = s->source->threads,
    };
    return wh_engine_create(&desc, &s->engine);
}

/* Vocabularies list their commonest tokens early. */
static wh_status submit(sampling *s, int index, uint64_t *random) {
    int32_t *start = s->ids + (int64_t)index * s->window, *end = start;
    if (s->source->start_id >= 0) *end++ = s->source->start_id;
    int common = (vocabulary_of(s->source) + 7) / 8;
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

static wh_status sample(sampling *s, uint64_t seed) {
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
        wh_watcher_show(s->source->watcher, "sampling text", total - s->left, total);
    }
    return WH_OK;
}

wh_status wh_corpus_sample(wh_corpus *corpus, const wh_corpus_source *source, int count, int window,
                           uint64_t seed) {
    if (count == 0) return WH_OK;
    sampling s = {source, count, window};
    WH_TRY(add_windows(corpus, count, window, &s.ids));
    s.ends = wh_calloc(count, sizeof *s.ends, "the sampled text");
    wh_status status = s.ends ? sample(&s, seed) : WH_NO_MEMORY;
    wh_engine_destroy(s.engine);
    free(s.ends);
    return status;
}

/* Users' texts may open with a start token, a common token or a rare one. */
wh_status wh_corpus_add_openings(wh_corpus *corpus, const wh_corpus_source *source, int count) {
    int32_t start = source->start_id, *ids;
    if (start < 0) start = wh_model_get_info(source->model)->start_id;
    int64_t earlier = corpus->tokens;
    int vocabulary = vocabulary_of(source);
    WH_TRY(add_windows(corpus, count, 1, &ids));
    uint64_t random = 0;
    for (int i = 0; i < count; i++) {
        uint64_t bits = wh_random_bits(&random);
        if (i % 16 == 0 && start >= 0 && start < vocabulary) ids[i] = start;
        else ids[i] = i % 3 ? corpus->ids[bits % earlier] : (int32_t)(bits % vocabulary);
    }
    return WH_OK;
}
