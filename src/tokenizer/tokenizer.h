/* What a wh_tokenizer holds, and encoding for chat templates. */
#ifndef WH_TOKENIZER_TOKENIZER_H
#define WH_TOKENIZER_TOKENIZER_H

#include "tokenizer/added_tokens.h"
#include "tokenizer/bpe.h"
#include "tokenizer/post_processor.h"
#include "tokenizer/pre_tokenizer.h"
#include "tokenizer/readings.h"
#include "writehead/tokenizer.h"

struct wh_tokenizer {
    wh_added_tokens added;
    wh_normalizer normalizer;
    wh_pre_tokenizer pre_tokenizer;
    wh_bpe model;
    wh_post_processor post_processor;
    wh_readings readings;
};

/* wh_tokenizer_open for a file that has been read from `path`. With split_special, the spelling of
 * a special token is encoded as text. */
wh_status wh_tokenizer_build(const char *path, const wh_source *source, bool split_special,
                             wh_tokenizer **tokenizer);

/* The id of the token that the file spells so, or WH_NO_ID. */
int32_t wh_tokenizer_find(const wh_tokenizer *tokenizer, wh_span content);

/* wh_tokenizer_encode for text that may be quoted in part. */
wh_status wh_tokenizer_encode_passage(const wh_tokenizer *tokenizer, wh_passage passage,
                                      bool add_special, int32_t **ids, size_t *count);

#endif
