/* A checkpoint's tokenizer as AutoTokenizer reads it: tokenizer.json, amended by the other files.
 */
#ifndef WH_TOKENIZER_CONFIG_H
#define WH_TOKENIZER_CONFIG_H

#include "checkpoint/config.h"
#include "writehead/tokenizer.h"

/* A tokenizer_class of transformers, as far as it changes the ids. */
typedef struct wh_tokenizer_class {
    const char *name; /* without "Fast" */
    /* What add_prefix_space sets: a ByteLevel that replaces the pre-tokenizer, the ByteLevel at its
     * end, or a Metaspace that replaces it and the normalizer. */
    enum { WH_NO_STAGE, WH_ONLY_BYTE_LEVEL, WH_LAST_BYTE_LEVEL, WH_METASPACE } prefixed_stage;
    const char *default_tokens[7]; /* bos, eos, unk, sep, pad, cls and mask; NULL for none */
} wh_tokenizer_class;

/* A token is an object, as in tokenizer.json's added_tokens, whose flags may be absent. One that
 * only the class names has the flag `default`. */
typedef struct wh_tokenizer_config {
    wh_config file, map; /* tokenizer_config.json and special_tokens_map.json, which may be empty */
    wh_config added;     /* added_tokens.json, if the file has no added_tokens_decoder */
    const wh_tokenizer_class *class;
    json_t *named;     /* {"bos_token": TOKEN, ...}, in the order in which new ones get ids */
    json_t *extra;     /* [TOKEN, ...]: the special tokens that have no name */
    json_t *constants; /* {"bos_token": "<s>", ...}, for a chat template */
} wh_tokenizer_config;

/* model_config is config.json. Does nothing if *config has been read already. */
wh_status wh_tokenizer_config_read(wh_checkpoint *checkpoint, const wh_config *model_config,
                                   const char *family, wh_tokenizer_config *config);
void wh_tokenizer_config_close(wh_tokenizer_config *config);

/* The string that a token, or a plain string, spells; NULL if it is empty or neither. */
json_t *wh_token_content(const json_t *token);

/* Extends the added_tokens of a tokenizer.json. `defaults` is whether the class's tokens count. */
wh_status wh_amend_added_tokens(const wh_tokenizer_config *config, bool defaults, json_t *settings);

/* Opens the checkpoint's tokenizer.json under the config. *bos is config.json's bos_token_id, or
 * negative, and becomes the id of the tokenizer's own bos_token if that is set. */
wh_status wh_tokenizer_open_checkpoint(wh_checkpoint *checkpoint, const wh_config *model_config,
                                       const wh_tokenizer_config *config, int32_t *bos,
                                       wh_tokenizer **tokenizer);

/* The id of the token under a name such as "eos_token" in an object, or a negative number. */
int32_t wh_tokenizer_find_named(const wh_tokenizer *tokenizer, const json_t *tokens,
                                const char *name);

/* For a call of jansson's that can fail only for want of memory. */
static inline wh_status wh_check_json_memory(int failed) {
    return failed ? WH_FAIL(WH_NO_MEMORY, "out of memory for the tokenizer's settings") : WH_OK;
}

#endif
