/* Finds a checkpoint's chat template, where transformers looks for it. */
#include "jinja/chat_template.h"

#include <strings.h>
#include <unistd.h>

#include "checkpoint/files.h"
#include "checkpoint/json_file.h"
#include "model/model.h"
#include "model/tokenizer_config.h"
#include "tokenizer/fields.h"

static wh_status compile(const char *path, wh_span source, json_t *tokens,
                         wh_chat_template **made) {
    wh_chat_template *compiled = NULL;
    wh_status status = wh_chat_template_compile(source, tokens, &compiled);
    if (status == WH_OK && !memmem(source.data, source.length, "{{", 2))
        status =
            WH_FAIL(WH_UNSUPPORTED, "the chat template is %s, so it leaves the user's message out",
                    source.length ? "plain text with no {{ }} of Jinja's" : "empty");
    if (status == WH_OK) status = wh_chat_template_try(compiled);
    if (status == WH_OK) *made = compiled;
    else wh_chat_template_destroy(compiled);
    return status == WH_OK ? WH_OK : WH_FAIL(status, "%s: %s", path, wh_last_error());
}

/* chat_template is the source, or a list of sources by name. */
static wh_status open_in_json(const wh_config *config, json_t *tokens, wh_chat_template **made) {
    const json_t *entry = wh_config_get(config, "chat_template"), *source = entry;
    if (!entry) return WH_FAIL(WH_NOT_FOUND, "%s has no chat_template", config->path);
    if (json_is_object(entry)) source = json_object_get(entry, "default");
    for (size_t i = 0; i < json_array_size(entry); i++) {
        const json_t *named = json_array_get(entry, i);
        const char *name = json_string_value(json_object_get(named, "name"));
        if (name && strcmp(name, "default") == 0) source = json_object_get(named, "template");
    }
    if (json_is_string(source)) return compile(config->path, wh_field_span(source), tokens, made);
    return WH_FAIL(WH_CORRUPT,
                   "%s: chat_template must be a string, or a list with a template named default",
                   config->path);
}

static wh_status open_file(const char *path, json_t *tokens, wh_chat_template **made) {
    const char *extension = strrchr(path, '.');
    if (extension && strcasecmp(extension, ".json") == 0) {
        wh_config config = {path};
        WH_TRY(wh_json_read_file(path, &config.object));
        wh_status status = open_in_json(&config, tokens, made);
        wh_config_close(&config);
        return status;
    }
    wh_mapped_file file;
    WH_TRY(wh_file_map(path, &file));
    wh_status status = compile(path, (wh_span){file.data, file.bytes}, tokens, made);
    wh_file_unmap(&file);
    return status;
}

static wh_status open_own(wh_checkpoint *checkpoint, const wh_config *config, json_t *tokens,
                          wh_chat_template **made) {
    /* transformers never saves this one, so the hub is not asked for it. */
    const char *path;
    char named[PATH_MAX];
    WH_TRY(wh_checkpoint_file(checkpoint, "config.json", &path));
    WH_TRY(wh_path_format(named, "%.*s/additional_chat_templates/default.jinja",
                          (int)(strrchr(path, '/') - path), path));
    if (access(named, F_OK) == 0) return open_file(named, tokens, made);
    wh_status status = wh_checkpoint_file(checkpoint, "chat_template.jinja", &path);
    if (status == WH_OK) return open_file(path, tokens, made);
    if (status != WH_NOT_FOUND) return status;
    if (wh_config_get(config, "chat_template")) return open_in_json(config, tokens, made);
    status = wh_checkpoint_file(checkpoint, "chat_template.json", &path);
    if (status == WH_OK) return open_file(path, tokens, made);
    if (status != WH_NOT_FOUND) return status;
    return WH_FAIL(WH_NOT_FOUND,
                   "%s has no chat template, so it is probably a base model; use its instruct or "
                   "chat version, or name a template file",
                   wh_checkpoint_name(checkpoint));
}

wh_status wh_model_open_chat_template(wh_model *model, const char *path,
                                      wh_chat_template **chat_template) {
    WH_REQUIRE(model);
    WH_REQUIRE(chat_template);
    const wh_tokenizer_config *config;
    WH_TRY(wh_model_get_tokenizer_config(model, &config));
    return path ? open_file(path, config->constants, chat_template)
                : open_own(model->checkpoint, &config->file, config->constants, chat_template);
}
