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

/* With the fewest digits that keep every number, so that 1e-05 stays as it was. */
static char *format_json(const json_t *object) {
    for (int digits = 15;; digits++) {
        char *text = json_dumps(object, JSON_INDENT(2) | JSON_REAL_PRECISION(digits));
        if (!text || digits == 17) return text;
        json_t *parsed = wh_json_parse(text, strlen(text), JSON_ALLOW_NUL, &(json_error_t){0});
        bool same = json_equal(parsed, object);
        json_decref(parsed);
        if (same) return text;
        free(text);
    }
}

/* An object that is NULL stands for a lack of memory. */
static wh_status save_json(const json_t *object, const char *folder, const char *name) {
    char *text = object ? format_json(object) : NULL;
    size_t length = text ? strlen(text) : 0;
    if (text) text[length] = '\n';
    FILE *from = text ? fmemopen(text, length + 1, "r") : NULL;
    wh_status status =
        from ? save(from, folder, name) : WH_FAIL(WH_NO_MEMORY, "out of memory for %s", name);
    free(text);
    return status;
}

/* gpt2 has no KV head count, but gpt_bigcode is gpt2 with MQA. */
static bool leaves_gpt2(const wh_model *model, int kv_heads) {
    return kv_heads != model->info.kv_heads && strcmp(model->info.family, "gpt2") == 0;
}

static wh_status write_config(const wh_model *model, int kv_heads, const char *folder) {
    static const char name[] = "config.json", count[] = "num_key_value_heads";
    if (kv_heads == model->info.kv_heads) return copy_if_present(model->checkpoint, name, folder);
    wh_config config;
    WH_TRY(wh_config_read(model->checkpoint, name, &config));
    json_t *object = config.object;
    bool fused = model->architecture.family->attention->qkv != NULL;
    int failed = 0;
    if (leaves_gpt2(model, kv_heads))
        failed |=
            json_object_update_new(object, json_pack("{ss s[s]}", "model_type", "gpt_bigcode",
                                                     "architectures", "GPTBigCodeForCausalLM"));
    if (fused) failed |= json_object_set_new(object, "multi_query", json_true());
    if (!fused || wh_config_has(&config, count))
        failed |= json_object_set_new(object, count, json_integer(kv_heads));
    json_object_del(object, "auto_map"); /* it names code that is not copied */
    wh_status status = save_json(failed ? NULL : object, folder, name);
    wh_config_close(&config);
    return status;
}

/* transformers knows gpt2's special tokens from its model_type, so they must be spelled out. */
static wh_status write_tokenizer_config(const wh_model *model, int kv_heads, const char *folder) {
    static const char name[] = "tokenizer_config.json", end[] = "<|endoftext|>";
    wh_checkpoint *checkpoint = model->checkpoint;
    if (!leaves_gpt2(model, kv_heads) || !wh_checkpoint_has_locally(checkpoint, "vocab.json") ||
        wh_checkpoint_has_locally(checkpoint, "special_tokens_map.json"))
        return copy_if_present(checkpoint, name, folder);
    wh_config config;
    wh_status status = wh_config_read(checkpoint, name, &config);
    if (status != WH_OK && status != WH_NOT_FOUND) return status;
    json_t *object = json_pack("{ss ss ss}", "bos_token", end, "eos_token", end, "unk_token", end);
    bool failed = config.object && json_object_update(object, config.object) != 0;
    status = save_json(failed ? NULL : object, folder, name);
    json_decref(object);
    wh_config_close(&config);
    return status;
}

wh_status wh_write_side_files(const wh_model *model, int kv_heads, const char *folder) {
    static const char *const copied[] = {
        "generation_config.json",
        "tokenizer.json",
        "tokenizer.model",
        "special_tokens_map.json",
        "added_tokens.json",
        "vocab.json",
        "merges.txt",
        "chat_template.jinja",
        "chat_template.json",
        "LICENSE",
        "LICENSE.txt",
        "LICENSE.md",
        "NOTICE",
    };
    for (size_t i = 0; i < WH_COUNT(copied); i++)
        WH_TRY(copy_if_present(model->checkpoint, copied[i], folder));
    WH_TRY(write_tokenizer_config(model, kv_heads, folder));
    return write_config(model, kv_heads, folder);
}
