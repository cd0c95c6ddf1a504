/* Finds a checkpoint's tokenizer class and special tokens. */
#include "model/tokenizer_config.h"

#include <string.h>

#include "base/sizes.h"
#include "checkpoint/files.h"
#include "checkpoint/json_file.h"
#include "model/model.h"

/* ---- The class ---- */

enum { PLAIN, GPT2, GPT_NEOX, QWEN2, LLAMA, GEMMA, CODEGEN, QWEN3_5, CODE_LLAMA, CLASSES };

#define END "\"<|endoftext|>\""
static const wh_tokenizer_class classes[CLASSES] = {
    [PLAIN] = {"TokenizersBackend", WH_NO_STAGE, "{}"},
    [GPT2] = {"GPT2Tokenizer", WH_ONLY_BYTE_LEVEL,
              "{\"bos_token\": " END ", \"eos_token\": " END ", \"unk_token\": " END "}"},
    [GPT_NEOX] = {"GPTNeoXTokenizer", WH_ONLY_BYTE_LEVEL,
                  "{\"bos_token\": " END ", \"eos_token\": " END ", \"unk_token\": " END
                  ", \"pad_token\": \"<|padding|>\"}"},
    [QWEN2] = {"Qwen2Tokenizer", WH_LAST_BYTE_LEVEL,
               "{\"eos_token\": " END ", \"unk_token\": " END ", \"pad_token\": " END "}"},
    [LLAMA] = {"LlamaTokenizer", WH_METASPACE,
               "{\"bos_token\": \"<s>\", \"eos_token\": \"</s>\", \"unk_token\": \"<unk>\"}"},
    [GEMMA] = {"GemmaTokenizer", WH_NO_STAGE,
               "{\"bos_token\": \"<bos>\", \"eos_token\": \"<eos>\", \"unk_token\": \"<unk>\", "
               "\"pad_token\": \"<pad>\", \"mask_token\": \"<mask>\"}"},
    [CODEGEN] = {"CodeGenTokenizer", WH_ONLY_BYTE_LEVEL,
                 "{\"bos_token\": " END ", \"eos_token\": " END ", \"unk_token\": " END "}"},
    [QWEN3_5] = {"Qwen3_5Tokenizer", WH_LAST_BYTE_LEVEL,
                 "{\"eos_token\": " END ", \"unk_token\": " END ", \"pad_token\": " END "}"},
    [CODE_LLAMA] = {"CodeLlamaTokenizer", WH_METASPACE,
                    "{\"bos_token\": \"<s>\", \"eos_token\": \"</s>\", \"unk_token\": \"<unk>\"}"},
};

static int class_named(const char *name) {
    size_t length = strlen(name) - (wh_text_ends_with(name, "Fast") ? strlen("Fast") : 0);
    for (int i = 0; i < CLASSES; i++)
        if (strlen(classes[i].name) == length && !strncmp(name, classes[i].name, length)) return i;
    return PLAIN;
}

/* In some families AutoTokenizer disregards the class that a checkpoint names. */
static int find_class(const wh_model *model, const wh_config *file) {
    const char *family = model->info.family;
    const json_t *name = wh_config_get(file, "tokenizer_class");
    if (!name) name = wh_config_get(&model->config, "tokenizer_class");
    if (!file->object || wh_is_among(family, WH_KEYS("mistral", "glm", "gpt_bigcode")))
        return PLAIN;
    if (strcmp(family, "qwen2") == 0) return QWEN2;
    if (json_is_string(name)) return class_named(json_string_value(name));
    if (wh_is_among(family, WH_KEYS("gpt2", "starcoder2"))) return GPT2;
    if (wh_is_among(family, WH_KEYS("gemma", "gemma3", "gemma3_text"))) return GEMMA;
    return strcmp(family, "qwen3") == 0 ? QWEN2 : PLAIN;
}

/* ---- Special tokens ---- */

static const char *const standard_names[] = {"bos_token", "eos_token", "unk_token",  "sep_token",
                                             "pad_token", "cls_token", "mask_token", NULL};

json_t *wh_token_content(const json_t *token) {
    json_t *content = json_is_object(token) ? json_object_get(token, "content") : (json_t *)token;
    return json_string_length(content) ? content : NULL;
}

static wh_status check_memory(int failed) {
    return failed ? WH_FAIL(WH_NO_MEMORY, "out of memory for the special tokens") : WH_OK;
}

static json_t *make_token(json_t *value) {
    return json_is_object(value) ? json_incref(value)
                                 : json_pack("{sO sb}", "content", value, "special", true);
}

static wh_status check_token(const wh_config *file, const char *key, const json_t *value) {
    if (json_is_string(value) || json_is_string(json_object_get(value, "content"))) return WH_OK;
    return wh_config_refuse(file, WH_CORRUPT, key,
                            "a token must be a string, or an object with one as its content");
}

/* A name keeps its place in the order when its token is replaced, or taken away by a null. */
static wh_status name_token(wh_tokenizer_config *c, const char *name, json_t *value) {
    json_t *token = wh_token_content(value) ? make_token(value) : json_null();
    return check_memory(json_object_set_new(c->named, name, token));
}

static wh_status read_named(wh_tokenizer_config *c, const wh_config *file) {
    const char *key;
    json_t *value;
    json_object_foreach(file->object, key, value) {
        bool standard = wh_is_among(key, standard_names);
        if (standard && !json_is_null(value)) WH_TRY(check_token(file, key, value));
        if (standard || (wh_text_ends_with(key, "_token") && wh_token_content(value)))
            WH_TRY(name_token(c, key, value));
    }
    static const char *const groups[] = {"extra_special_tokens", "model_specific_special_tokens"};
    for (size_t i = 0; i < WH_COUNT(groups); i++) {
        json_object_foreach(json_object_get(file->object, groups[i]), key, value) {
            WH_TRY(check_token(file, groups[i], value));
            WH_TRY(name_token(c, key, value));
        }
    }
    return WH_OK;
}

static wh_status read_extra(wh_tokenizer_config *c, const wh_config *file, const char *key) {
    const json_t *list = wh_config_get(file, key);
    if (list && !json_is_array(list) && !json_is_object(list))
        return wh_config_refuse(file, WH_CORRUPT, key, "it must be a list of tokens");
    for (size_t i = 0; i < json_array_size(list); i++) {
        json_t *value = json_array_get(list, i);
        WH_TRY(check_token(file, key, value));
        WH_TRY(check_memory(json_array_append_new(c->extra, make_token(value))));
    }
    return WH_OK;
}

/* The older key counts only where the newer lists nothing, and in the first file that has it. */
static wh_status read_extras(wh_tokenizer_config *c, const wh_config *map) {
    static const char newer[] = "extra_special_tokens", older[] = "additional_special_tokens";
    WH_TRY(read_extra(c, &c->file, newer));
    if (!json_array_size(c->extra)) WH_TRY(read_extra(c, &c->file, older));
    WH_TRY(read_extra(c, map, newer));
    bool settled = json_array_size(c->extra) || wh_config_get(&c->file, older);
    return settled ? WH_OK : read_extra(c, map, older);
}

static wh_status read_defaults(wh_tokenizer_config *c) {
    json_t *defaults;
    WH_TRY(wh_json_read_text(c->class->name, c->class->default_tokens, &defaults));
    int failed = 0;
    for (const char *const *name = standard_names; *name; name++) {
        json_t *text = json_object_get(defaults, *name);
        json_t *token = text ? json_pack("{sO sb}", "content", text, "default", true) : json_null();
        failed |= json_object_set_new(c->named, *name, token);
    }
    json_decref(defaults);
    return check_memory(failed);
}

/* `map` is special_tokens_map.json if it counts. It has the last word on the standard names. */
static wh_status read_special_tokens(wh_tokenizer_config *c, const wh_config *map) {
    WH_TRY(read_defaults(c));
    WH_TRY(read_named(c, map));
    WH_TRY(read_named(c, &c->file));
    for (const char *const *name = standard_names; *name; name++)
        if (wh_config_has(map, *name))
            WH_TRY(name_token(c, *name, json_object_get(map->object, *name)));
    const char *name;
    json_t *token;
    json_object_foreach(c->named, name, token) {
        json_t *content = wh_token_content(token);
        if (content) WH_TRY(check_memory(json_object_set(c->constants, name, content)));
    }
    return read_extras(c, map);
}

/* ---- The files ---- */

/* added_tokens_decoder took the place of the two older files. The map is read even so, since its
 * eos_token still ends an answer, but then it is no fault if it cannot be parsed. */
static wh_status read_files(wh_model *model, wh_tokenizer_config *c) {
    WH_TRY(wh_config_read_optional(model->checkpoint, "tokenizer_config.json", &c->file));
    bool older = !wh_config_get(&c->file, "added_tokens_decoder");
    wh_status status =
        wh_config_read_optional(model->checkpoint, "special_tokens_map.json", &c->map);
    if (older || status != WH_CORRUPT) WH_TRY(status);
    if (older) WH_TRY(wh_config_read_optional(model->checkpoint, "added_tokens.json", &c->added));
    c->class = &classes[find_class(model, &c->file)];
    c->named = json_object();
    c->extra = json_array();
    c->constants = json_object();
    WH_TRY(check_memory(!c->named || !c->extra || !c->constants));
    return read_special_tokens(c, older ? &c->map : &(wh_config){0});
}

wh_status wh_model_get_tokenizer_config(wh_model *model, const wh_tokenizer_config **config) {
    wh_tokenizer_config *c = &model->tokenizer_config;
    wh_status status = c->class ? WH_OK : read_files(model, c);
    if (status == WH_OK) *config = c;
    else wh_tokenizer_config_close(c);
    return status;
}

void wh_tokenizer_config_close(wh_tokenizer_config *config) {
    wh_config_close(&config->file);
    wh_config_close(&config->map);
    wh_config_close(&config->added);
    json_decref(config->named);
    json_decref(config->extra);
    json_decref(config->constants);
    *config = (wh_tokenizer_config){0};
}
