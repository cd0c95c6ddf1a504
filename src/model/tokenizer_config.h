/* What a checkpoint says about its tokenizer outside tokenizer.json, as AutoTokenizer reads it. */
#ifndef WH_MODEL_TOKENIZER_CONFIG_H
#define WH_MODEL_TOKENIZER_CONFIG_H

#include "checkpoint/config.h"
#include "writehead/model.h"

/* A tokenizer_class of transformers, as far as it changes the ids. */
typedef struct wh_tokenizer_class {
    const char *name; /* without "Fast" */
    /* The stage that add_prefix_space changes in this class. */
    enum { WH_NO_STAGE, WH_ONLY_BYTE_LEVEL, WH_LAST_BYTE_LEVEL, WH_METASPACE } prefixed_stage;
    const char *default_tokens; /* a JSON object such as {"eos_token": "</s>"} */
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

/* The files are read at the first call, and the model owns the result. */
wh_status wh_model_get_tokenizer_config(wh_model *model, const wh_tokenizer_config **config);
void wh_tokenizer_config_close(wh_tokenizer_config *config);

/* The text of a token, or a string itself. NULL if there is none, or it is empty. */
json_t *wh_token_content(const json_t *token);

/* Whether AutoTokenizer keeps the class for a tokenizer.json with these settings. It does not keep
 * LlamaTokenizer for a byte-level file, such as DeepSeek's. */
bool wh_tokenizer_class_fits(const wh_tokenizer_class *class, json_t *settings);

/* Rewrite the settings of a tokenizer.json: the first its added_tokens, and the second its stages.
 * model_config is config.json, and `tokens` is the size of the tokenizer's vocabulary. */
wh_status wh_amend_added_tokens(const wh_tokenizer_config *config, json_t *settings);
wh_status wh_amend_stages(const wh_tokenizer_config *config, const wh_config *model_config,
                          size_t tokens, json_t *settings);

#endif
