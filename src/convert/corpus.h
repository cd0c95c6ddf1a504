/* Tokens to calibrate or score on: windows of a user's text, or of text that the model writes. */
#ifndef WH_CONVERT_CORPUS_H
#define WH_CONVERT_CORPUS_H

#include "convert/watcher.h"
#include "writehead/model.h"

/* Windows that each start a text. A zeroed struct is empty. */
typedef struct wh_corpus {
    int count;
    int64_t tokens;
    int32_t *lengths; /* [count] */
    int32_t *ids;     /* [tokens] */
} wh_corpus;

void wh_corpus_free(wh_corpus *corpus);

/* Where windows come from. */
typedef struct wh_corpus_source {
    const wh_model *model;
    const wh_tokenizer *tokenizer; /* only text needs it */
    int32_t start_id;              /* what the tokenizer puts before a text; negative if nothing */
    int threads;
    wh_watcher watcher;
} wh_corpus_source;

/* Fills in start_id. */
wh_status wh_corpus_find_start(wh_corpus_source *source);

/* A text's ids, without special ones. Of a text with far more than `wanted`, only evenly spaced
 * pieces are encoded. The caller frees *ids, even after a failure. */
wh_status wh_corpus_encode(const wh_corpus_source *source, const char *text, int64_t wanted,
                           int32_t **ids, int64_t *count);

/* Adds ids[count] in windows. If that would be more than `wanted` tokens, they are spaced evenly.
 */
wh_status wh_corpus_cut(wh_corpus *corpus, const wh_corpus_source *source, const int32_t *ids,
                        int64_t count, int window, int64_t wanted);

/* Adds `count` windows that the loaded model writes, each from a random token. They depend only on
 * the model and the seed. */
wh_status wh_corpus_sample(wh_corpus *corpus, const wh_corpus_source *source, int count, int window,
                           uint64_t seed);

/* Adds `count` windows of one token to a corpus that has some. Most heads rest their attention on a
 * text's first token, so a fit needs more examples of one than long windows give. */
wh_status wh_corpus_add_openings(wh_corpus *corpus, const wh_corpus_source *source, int count);

#endif
