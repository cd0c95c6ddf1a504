/* Opens a checkpoint's tokenizer, and takes the model's start and end tokens from it. */
#include "tokenizer/tokenizer.h"

#include <stdio.h>

#include "base/sizes.h"
#include "checkpoint/files.h"
#include "model/model.h"

/* A tiktoken file is lines of a token in base64 and its rank, which starts from 0. */
static bool is_tiktoken(const char *path) {
    wh_mapped_file file;
    if (wh_file_map(path, &file) != WH_OK) return false;
    char start[64] = "";
    memcpy(start, file.data, file.bytes < sizeof start ? file.bytes : sizeof start - 1);
    wh_file_unmap(&file);
    return sscanf(start, "%*[A-Za-z0-9+/=]%*1[ ]%1[0-9]", (char[2]){0}) == 1;
}

static wh_status explain_absence(wh_model *model) {
    const char *path, *name = wh_checkpoint_name(model->checkpoint);
    char absence[1024];
    snprintf(absence, sizeof absence, "%s", wh_last_error());
    if (wh_checkpoint_file(model->checkpoint, "tokenizer.model", &path) != WH_OK)
        return WH_FAIL(WH_NOT_FOUND, "%s", absence);
    if (is_tiktoken(path))
        return WH_FAIL(WH_UNSUPPORTED,
                       "%s has tiktoken's tokenizer.model but no tokenizer.json; use the model's "
                       "-hf checkpoint, which has one, such as zai-org/glm-4-9b-chat-hf for GLM-4",
                       name);
    return WH_FAIL(
        WH_UNSUPPORTED,
        "%s has SentencePiece's tokenizer.model but no tokenizer.json; write one into a "
        "local copy of the model with `python examples/convert_tokenizer.py FOLDER`, from "
        "writehead's source",
        name);
}

static wh_status build(const wh_model *model, const wh_tokenizer_config *config, const char *path,
                       wh_tokenizer **tokenizer) {
    bool split_special = false;
    WH_TRY(wh_config_bool(&config->file, "split_special_tokens", &split_special));
    wh_source source;
    WH_TRY(wh_source_read(path, &source));
    size_t tokens = source.tokens.bytes / sizeof(wh_listed_token);
    wh_status status = wh_amend_added_tokens(config, source.settings);
    if (status == WH_OK) status = wh_amend_stages(config, &model->config, tokens, source.settings);
    if (status == WH_OK) status = wh_tokenizer_build(path, &source, split_special, tokenizer);
    wh_source_free(&source);
    return status;
}

static int32_t id_of(const wh_tokenizer *tokenizer, const json_t *tokens, const char *name) {
    const json_t *content = wh_token_content(json_object_get(tokens, name));
    return content ? wh_tokenizer_find(tokenizer, wh_field_span(content)) : WH_NO_ID;
}

/* transformers 5 ignores add_bos_token, but the model was trained under a version that did not. */
static wh_status take_special_ids(wh_model *model, const wh_tokenizer_config *config,
                                  wh_tokenizer *tokenizer) {
    bool add_bos = false;
    WH_TRY(wh_config_bool(&config->file, "add_bos_token", &add_bos));
    int32_t bos = id_of(tokenizer, config->named, "bos_token");
    if (bos == WH_NO_ID && !wh_config_has(&config->file, "bos_token")) bos = model->info.start_id;
    if (add_bos && bos >= 0) WH_TRY(wh_post_processor_open_with(&tokenizer->post_processor, bos));

    if (model->knows_tokenizer) return WH_OK;
    const json_t *places[] = {config->named, config->file.object, config->map.object};
    for (size_t i = 0; i < WH_COUNT(places); i++)
        WH_TRY(wh_model_add_stop_id(model, id_of(tokenizer, places[i], "eos_token")));
    if (model->info.start_id < 0 && bos < model->info.vocabulary) model->info.start_id = bos;
    model->knows_tokenizer = true;
    return WH_OK;
}

static wh_status open_tokenizer(wh_model *model, wh_tokenizer **tokenizer) {
    const char *path;
    wh_status status = wh_checkpoint_file(model->checkpoint, "tokenizer.json", &path);
    if (status != WH_OK) return status == WH_NOT_FOUND ? explain_absence(model) : status;
    const wh_tokenizer_config *config;
    WH_TRY(wh_model_get_tokenizer_config(model, &config));
    wh_tokenizer *built;
    WH_TRY(build(model, config, path, &built));
    status = take_special_ids(model, config, built);
    if (status == WH_OK) *tokenizer = built;
    else wh_tokenizer_destroy(built);
    return status;
}

wh_status wh_model_open_tokenizer(wh_model *model, wh_tokenizer **tokenizer) {
    WH_REQUIRE(model);
    WH_REQUIRE(tokenizer);
    if (!model->spare_tokenizer) return open_tokenizer(model, tokenizer);
    *tokenizer = model->spare_tokenizer;
    model->spare_tokenizer = NULL;
    return WH_OK;
}

wh_status wh_model_complete_stop_ids(wh_model *model) {
    if (model->knows_tokenizer) return WH_OK;
    const wh_tokenizer_config *config;
    wh_status status = wh_model_get_tokenizer_config(model, &config);
    if (status == WH_OK && (json_object_size(config->constants) || config->map.object))
        status = open_tokenizer(model, &model->spare_tokenizer);
    /* A model whose tokenizer cannot be used here still runs on ids. */
    bool unusable = status == WH_NOT_FOUND || status == WH_UNSUPPORTED || status == WH_CORRUPT;
    return unusable ? WH_OK : status;
}
