/* Makes an outline from a config file, a pipe, a folder, a name on the hub or plain numbers. */
#include "cli/plan_source.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/memory.h"
#include "checkpoint/json_file.h"
#include "cli/text_file.h"
#include "hub/hub.h"
#include "model/rope.h"
#include "planner/footprint.h"

static wh_status read_piped_config(const char *path, wh_config *config) {
    char *text = NULL;
    config->path = strcmp(path, "-") == 0 ? "standard input" : path;
    wh_status status = text_file_read(path, &text);
    if (status == WH_OK && !*text) status = WH_FAIL(WH_CORRUPT, "%s is empty", config->path);
    if (status == WH_OK) status = wh_json_read_text(config->path, text, &config->object);
    free(text);
    return status;
}

static wh_status read_config(const char *model, plan_source *s) {
    struct stat info;
    bool exists = stat(model, &info) == 0;
    if (strcmp(model, "-") == 0 || (exists && S_ISFIFO(info.st_mode)))
        return read_piped_config(model, &s->config);
    const char *ending = strstr(model, "://") ? NULL : strrchr(model, '.');
    if (exists ? !S_ISDIR(info.st_mode) : ending && strcmp(ending, ".json") == 0) {
        s->config.path = model;
        return wh_json_read_file(model, &s->config.object);
    }
    WH_TRY(wh_checkpoint_open(model, NULL, NULL, &s->checkpoint));
    return wh_config_read(s->checkpoint, "config.json", &s->config);
}

static wh_status or_assume(wh_outline *outline, const char *option, bool given, int fallback,
                           int *value) {
    if (given) return WH_OK;
    *value = fallback;
    return wh_outline_assume(outline, option, json_integer(fallback));
}

static wh_status outline_numbers(plan_numbers m, wh_outline *outline) {
    *outline = (wh_outline){
        .model_type = "", .layer_count = m.layers, .assumed = json_object(), .notes = json_array()};
    outline->layers = wh_calloc(m.layers, sizeof *outline->layers, "a model's layers");
    if (!outline->layers) return WH_NO_MEMORY;
    wh_layer_outline layer = {.heads = m.heads,
                              .kv_heads = m.kv_heads,
                              .head_dim = m.head_dim,
                              .value_dim = m.value_dim ? m.value_dim : m.head_dim,
                              .window = (int)m.window};
    if (m.latent_rank) {
        WH_TRY(or_assume(outline, "--rope-dim", m.rope_dim >= 0, WH_USUAL_ROPE_DIM, &m.rope_dim));
        WH_TRY(wh_check_range("--latent-rank plus --rope-dim", m.latent_rank + m.rope_dim, 1,
                              WH_MAX_DIM));
        outline->latent = (wh_latent_outline){0, m.latent_rank, m.head_dim - m.rope_dim, m.rope_dim,
                                              layer.value_dim};
        layer.latent = true;
        layer.kv_heads = 1;
        layer.head_dim = m.latent_rank + m.rope_dim;
        layer.value_dim = m.latent_rank;
    }
    WH_TRY(or_assume(outline, "--kv-heads", layer.kv_heads, m.heads, &layer.kv_heads));
    for (int i = 0; i < m.layers; i++) outline->layers[i] = layer;
    return WH_OK;
}

wh_status plan_source_read(const plan_options *options, plan_source *source, wh_outline *outline) {
    if (!options->model) return outline_numbers(options->plain, outline);
    WH_TRY(read_config(options->model, source));
    WH_TRY(wh_outline_read(&source->config, outline));
    outline->context = wh_rope_context(&outline->text, outline->context);
    return WH_OK;
}

void plan_source_close(plan_source *source) {
    wh_config_close(&source->config);
    wh_checkpoint_destroy(source->checkpoint);
}
