/* Writes a converted checkpoint's config, and copies its other small files. */
#include "convert/side_files.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "checkpoint/json_file.h"
#include "model/model.h"

/* from may be a file or a text in memory. It is closed. */
static wh_status save(FILE *from, const char *folder, const char *name) {
    char path[PATH_MAX], block[1 << 16];
    wh_status status = wh_path_format(path, "%s/%s", folder, name);
    FILE *to = status == WH_OK ? fopen(path, "wxe") : NULL;
    bool good = to != NULL;
    for (size_t bytes; good && (bytes = fread(block, 1, sizeof block, from)) > 0;)
        good = fwrite(block, 1, bytes, to) == bytes;
    if (ferror(from)) status = wh_path_fail("read the model's", name);
    if (status == WH_OK && (!good || fflush(to) != 0 || fsync(fileno(to)) != 0))
        status = wh_path_fail("write", path);
    if (to) fclose(to);
    fclose(from);
    return status;
}

static wh_status copy_if_present(wh_checkpoint *checkpoint, const char *name, const char *folder) {
    const char *path;
    wh_status status = wh_checkpoint_file(checkpoint, name, &path);
    if (status != WH_OK) return status == WH_NOT_FOUND ? WH_OK : status;
    FILE *from = fopen(path, "re");
    return from ? save(from, folder, name) : wh_path_fail("open", path);
}

/* gpt2 has no KV head count, but gpt_bigcode is gpt2 with MQA. */
static bool edit_config(json_t *config, const wh_architecture *a, int kv_heads) {
    json_t *changes;
    if (strcmp(a->model_type, "gpt2") == 0) {
        changes = json_pack("{ss s[s] sb}", "model_type", "gpt_bigcode", "architectures",
                            "GPTBigCodeForCausalLM", "multi_query", true);
        /* transformers would otherwise choose a tokenizer class without gpt2's special tokens. */
        if (!json_is_string(json_object_get(config, "tokenizer_class")))
            json_object_set_new(changes, "tokenizer_class", json_string("GPT2Tokenizer"));
    } else {
        changes =
            a->family->attention->qkv ? json_pack("{sb}", "multi_query", true) : json_object();
    }
    if (!a->family->attention->qkv || json_object_get(config, "num_key_value_heads"))
        json_object_set_new(changes, "num_key_value_heads", json_integer(kv_heads));
    json_object_del(config, "auto_map"); /* it names code that is not copied */
    return json_object_size(changes) > 0 && json_object_update_new(config, changes) == 0;
}

/* With the fewest digits that keep every number, so that 1e-05 stays as it was. */
static char *format_config(const json_t *config) {
    for (int digits = 15;; digits++) {
        char *text = json_dumps(config, JSON_INDENT(2) | JSON_REAL_PRECISION(digits));
        if (!text || digits == 17) return text;
        json_t *parsed = wh_json_parse(text, strlen(text), JSON_ALLOW_NUL, &(json_error_t){0});
        bool same = json_equal(parsed, config);
        json_decref(parsed);
        if (same) return text;
        free(text);
    }
}

static wh_status write_config(const wh_model *model, int kv_heads, const char *folder) {
    static const char name[] = "config.json";
    if (kv_heads == model->info.kv_heads) return copy_if_present(model->checkpoint, name, folder);
    wh_config config;
    WH_TRY(wh_config_read(model->checkpoint, name, &config));
    char *text = edit_config(config.object, &model->architecture, kv_heads)
                     ? format_config(config.object)
                     : NULL;
    wh_config_close(&config);
    size_t length = text ? strlen(text) : 0;
    if (text) text[length] = '\n';
    FILE *from = text ? fmemopen(text, length + 1, "r") : NULL;
    wh_status status =
        from ? save(from, folder, name) : WH_FAIL(WH_NO_MEMORY, "out of memory for %s", name);
    free(text);
    return status;
}

wh_status wh_write_side_files(const wh_model *model, int kv_heads, const char *folder) {
    static const char *const copied[] = {
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "tokenizer.model",
        "special_tokens_map.json",
        "added_tokens.json",
        "vocab.json",
        "merges.txt",
        "chat_template.jinja",
        "chat_template.json",
        "LICENSE",
        "LICENSE.txt",
        "NOTICE",
    };
    for (size_t i = 0; i < WH_COUNT(copied); i++)
        WH_TRY(copy_if_present(model->checkpoint, copied[i], folder));
    return write_config(model, kv_heads, folder);
}
