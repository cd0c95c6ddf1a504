/* Finds the language model in a config, reads its sizes, and describes its cache. */
#include "model/outline.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "cache/geometry.h"
#include "model/outline_reader.h"
#include "writehead/layer.h"

wh_status wh_outline_assume(wh_outline *outline, const char *key, json_t *value) {
    if (json_object_set_new(outline->assumed, key, value) == 0) return WH_OK;
    return WH_FAIL(WH_NO_MEMORY, "out of memory for the default of %s", key);
}

wh_status wh_outline_note(wh_outline *outline, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    json_t *note = json_vsprintf(format, arguments);
    va_end(arguments);
    for (size_t i = 0; i < json_array_size(outline->notes); i++) {
        if (!json_equal(note, json_array_get(outline->notes, i))) continue;
        json_decref(note);
        return WH_OK;
    }
    if (json_array_append_new(outline->notes, note) == 0) return WH_OK;
    return WH_FAIL(WH_NO_MEMORY, "out of memory for a note on the config");
}

wh_status wh_outline_int(wh_outline *outline, const wh_config *config, const char *key, int low,
                         int high, int *value) {
    WH_TRY(wh_config_int(config, key, low, high, value));
    if (wh_config_get(config, key)) return WH_OK;
    return wh_outline_assume(outline, key, json_integer(*value));
}

static wh_status read_stored_type(const wh_config *config, wh_type *type) {
    const char *name = "";
    WH_TRY(wh_config_string(config, "torch_dtype", &name));
    WH_TRY(wh_config_string(config, "dtype", &name));
    *type = strcmp(name, "float32") == 0    ? WH_F32
            : strcmp(name, "float16") == 0  ? WH_F16
            : strcmp(name, "bfloat16") == 0 ? WH_BF16
                                            : WH_TYPE_DEFAULT;
    return WH_OK;
}

/* Goes down through the wrappers. The innermost model_type counts, and the outermost dtype. */
static wh_status find_text_model(const wh_config *config, wh_outline *outline) {
    outline->text = *config;
    WH_TRY(wh_config_string(config, "model_type", &outline->model_type));
    WH_TRY(wh_outline_check_scope(config, wh_model_type_find(outline->model_type)));
    if (!outline->type) WH_TRY(read_stored_type(config, &outline->type));

    const char *key = wh_config_spelling(
        config, WH_KEYS("text_config", "llm_config", "language_config", "thinker_config"));
    wh_config nested;
    WH_TRY(wh_config_section(config, key, &nested));
    return nested.object ? find_text_model(&nested, outline) : WH_OK;
}

static wh_status read_layer_count(const wh_outline_reader *reader, int *count) {
    const wh_config *text = reader->text;
    const char *key =
        wh_config_spelling(text, WH_KEYS("num_hidden_layers", "n_layer", "n_layers", "num_layers",
                                         "num_transformer_layers", "layers"));
    if (!wh_config_get(text, key)) *count = wh_outline_listed_layers(text);
    if (*count) return wh_config_int(text, key, 1, WH_MAX_LAYERS, count);

    int factor = 1;
    if ((reader->type->traits & WH_TWIN_LAYERS) && wh_config_get(text, "num_layers")) {
        key = "num_layers";
        factor = 2;
    } else if (reader->outline->sizes_may_default && !(reader->type->traits & WH_TWIN_LAYERS)) {
        *count = reader->type->layers;
    }
    WH_TRY(wh_outline_int(reader->outline, text, key, 1, WH_MAX_LAYERS / factor, count));
    *count *= factor;
    return WH_OK;
}

static wh_status read_sizes(const wh_outline_reader *reader) {
    wh_outline *outline = reader->outline;
    const wh_config *text = reader->text;
    WH_TRY(read_layer_count(reader, &outline->layer_count));
    outline->hidden = outline->sizes_may_default ? reader->type->hidden : 0;
    if (outline->hidden || wh_config_get(text, reader->hidden_key))
        WH_TRY(wh_outline_int(outline, text, reader->hidden_key, 1, WH_MAX_FEATURES,
                              &outline->hidden));

    const char *key = wh_config_spelling(
        text, WH_KEYS("max_position_embeddings", "n_positions", "max_seq_len", "seq_length",
                      "max_sequence_length", "max_context_length", "model_max_length"));
    outline->context = reader->type->context;
    if (!outline->context && !wh_config_get(text, key)) return WH_OK;
    return wh_outline_int(outline, text, key, 1, WH_MAX_TOKENS, &outline->context);
}

wh_status wh_outline_read(const wh_config *config, wh_outline *outline) {
    *outline = (wh_outline){.model_type = "", .assumed = json_object(), .notes = json_array()};
    WH_TRY(find_text_model(config, outline));
    const wh_model_type *type = wh_model_type_find(outline->model_type);
    outline->known_type = type->name;
    outline->sizes_may_default =
        outline->text.object != config->object || (type->traits & WH_SPARSE);
    const wh_outline_reader reader = {
        .outline = outline,
        .text = &outline->text,
        .type = type,
        .hidden_key =
            wh_config_spelling(&outline->text, WH_KEYS("hidden_size", "n_embd", "n_embed",
                                                       "d_model", "model_dim", "embed_dim", "dim")),
    };
    WH_TRY(read_sizes(&reader));
    outline->layers = wh_calloc(outline->layer_count, sizeof *outline->layers, "a model's layers");
    if (!outline->layers) return WH_NO_MEMORY;

    char roles[WH_MAX_LAYERS];
    WH_TRY(wh_outline_read_roles(&reader, roles));
    WH_TRY(wh_outline_read_heads(&reader, roles));
    return wh_outline_note_gaps(&reader);
}

void wh_outline_free(wh_outline *outline) {
    free(outline->layers);
    json_decref(outline->assumed);
    json_decref(outline->notes);
}

wh_status wh_outline_require_hidden(const wh_outline *outline) {
    if (outline->hidden) return WH_OK;
    return wh_config_refuse(&outline->text, WH_CORRUPT, "hidden_size",
                            "it must give the width of the model");
}

const wh_layer_outline *wh_typical_layer(const wh_outline *outline) {
    const wh_layer_outline *end = outline->layers + outline->layer_count,
                           *typical = outline->layers;
    int most = 0;
    for (const wh_layer_outline *layer = outline->layers; end - layer > most; layer++) {
        if (layer->kind != WH_LAYER_CACHED) continue;
        int alike = 0;
        for (const wh_layer_outline *other = layer; other < end; other++)
            alike += other->kind == WH_LAYER_CACHED && other->heads == layer->heads &&
                     other->kv_heads == layer->kv_heads && other->head_dim == layer->head_dim;
        if (alike <= most) continue;
        typical = layer;
        most = alike;
    }
    return typical;
}

wh_status wh_outline_describe_cache(const wh_outline *outline, wh_type type, wh_type value_type,
                                    wh_cache_desc *desc) {
    wh_kv_shape *shapes = wh_calloc(outline->layer_count, sizeof *shapes, "a cache's layers");
    int32_t *windows = wh_calloc(outline->layer_count, sizeof *windows, "a cache's layers");
    *desc = (wh_cache_desc){.shapes = shapes, .windows = windows};
    if (!shapes || !windows) return WH_NO_MEMORY;
    for (int i = 0; i < outline->layer_count; i++) {
        const wh_layer_outline *layer = &outline->layers[i];
        if (layer->kind != WH_LAYER_CACHED) continue;
        windows[desc->layers] = layer->window;
        shapes[desc->layers++] = (wh_kv_shape){.kv_heads = layer->kv_heads,
                                               .head_dim = layer->head_dim,
                                               .value_dim = layer->value_dim,
                                               .type = type,
                                               .value_type = value_type,
                                               .latent = layer->latent};
    }
    return WH_OK;
}

void wh_outline_free_cache_desc(wh_cache_desc *desc) {
    free((void *)desc->shapes);
    free((void *)desc->windows);
}
