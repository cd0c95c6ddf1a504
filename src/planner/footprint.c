/* Sizes a model's cache with the allocator's own arithmetic. */
#include "planner/planner.h"

#include <stdlib.h>

#include "base/memory.h"
#include "kernels/panel.h"

/* ---- Kinds ---- */

const char *wh_variant_name(wh_variant kind) {
    static const char *const names[WH_VARIANTS] = {"MHA", "GQA", "MQA", "MLA"};
    return names[kind];
}

wh_variant wh_variant_of(const wh_layer_config *layer) {
    if (layer->latent) return WH_MLA;
    return layer->kv_heads == layer->heads ? WH_MHA : layer->kv_heads == 1 ? WH_MQA : WH_GQA;
}

/* The usual count, or the nearest below it that divides the heads into real groups; else 1. */
static int grouped_kv_heads(int heads) {
    int kv_heads = (int)wh_max(1, wh_min(WH_USUAL_KV_HEADS, heads / 2));
    while (heads % kv_heads) kv_heads--;
    return kv_heads;
}

static void change_kind(wh_layer_config *layer, wh_variant kind, const wh_latent_widths *latent) {
    if (kind == WH_MLA) {
        layer->head_dim = WH_USUAL_KV_RANK + WH_USUAL_ROPE_DIM;
        layer->value_dim = WH_USUAL_KV_RANK;
    } else if (layer->latent) {
        layer->head_dim = latent->nope_dim + latent->rope_dim;
        layer->value_dim = latent->value_dim;
    }
    layer->latent = kind == WH_MLA;
    layer->kv_heads = kind == WH_MHA   ? layer->heads
                      : kind == WH_GQA ? grouped_kv_heads(layer->heads)
                                       : 1;
}

wh_status wh_config_as_variant(const wh_model_config *config, wh_variant kind,
                               wh_model_config *variant) {
    *variant = (wh_model_config){0};
    variant->layers = wh_calloc(config->layer_count, sizeof *variant->layers, "a model's layers");
    if (!variant->layers) return WH_NO_MEMORY;
    bool own = wh_variant_of(wh_typical_layer(config)) == kind;
    for (int i = 0; i < config->layer_count; i++) {
        wh_layer_config *layer = &variant->layers[i];
        *layer = config->layers[i];
        if (!own && layer->cache != WH_NO_CACHE) change_kind(layer, kind, &config->latent);
    }
    variant->layer_count = config->layer_count;
    if (wh_variant_of(wh_typical_layer(variant)) != kind) variant->layer_count = 0;
    return WH_OK;
}

/* ---- Sizes ---- */

static int64_t panel_padding(wh_panel panel, int width) {
    return panel.integer ? 0 : panel.bytes / WH_TILE - (int64_t)width * wh_type_bytes(panel.type);
}

/* The bytes of a token that only fill a float head up to whole vectors. */
static size_t token_padding(const wh_kv_shape *s) {
    int64_t keys = panel_padding(wh_panel_of(s->type, s->head_dim, WH_TILE), s->head_dim);
    int64_t values = panel_padding(wh_panel_of(s->value_type, WH_TILE, s->value_dim), s->value_dim);
    return s->kv_heads * (keys + (s->latent ? 0 : values));
}

static wh_status measure_sequence(const wh_model_config *config, const wh_workload *workload,
                                  int tokens, wh_cache_size *size) {
    wh_cache_desc desc;
    wh_status status = wh_describe_cache(config, workload->type, workload->value_type, &desc);
    for (int i = 0; workload->sketched && i < desc.layers; i++)
        ((wh_kv_shape *)desc.shapes)[i].sketch_bits = WH_SKETCH_BITS;
    if (status == WH_OK) status = wh_cache_measure(&desc, tokens, workload->step_tokens, size);
    for (int i = 0; status == WH_OK && i < desc.layers; i++) {
        size_t padding = token_padding(&desc.shapes[i]);
        int window = desc.windows[i];
        size->token_bytes -= padding;
        size->window_token_bytes -= window ? padding : 0;
        size->exact_bytes -= padding * (window ? wh_min(tokens, window) : tokens);
    }
    wh_free_cache_desc(&desc);
    return status;
}

wh_status wh_footprint_of(const wh_model_config *config, const wh_workload *workload,
                          wh_footprint *footprint) {
    wh_cache_size size;
    WH_TRY(measure_sequence(config, workload, workload->tokens, &size));
    size_t unwindowed =
        wh_size_mul(wh_size_mul(size.token_bytes, workload->tokens), workload->batch);
    size_t allocated = wh_size_mul(size.peak_bytes, workload->batch);
    if (unwindowed > INT64_MAX || allocated > INT64_MAX)
        return WH_FAIL(WH_INVALID, "the size of %d x %d tokens of %zu bytes overflows 2^63",
                       workload->batch, workload->tokens, size.token_bytes);
    *footprint = (wh_footprint){.token_bytes = (int64_t)size.token_bytes,
                                .total_bytes = (int64_t)size.exact_bytes * workload->batch,
                                .unwindowed_bytes = (int64_t)unwindowed,
                                .allocated_bytes = (int64_t)allocated};
    return WH_OK;
}

static wh_status longest_sequence(const wh_model_config *config, const wh_workload *workload,
                                  size_t memory, int64_t *tokens) {
    int widest = 0;
    for (int i = 0; i < config->layer_count; i++)
        widest = (int)wh_max(widest, config->layers[i].window);
    wh_cache_size size;
    WH_TRY(measure_sequence(config, workload, widest, &size));
    if (size.exact_bytes <= memory) { /* from here on, only the layers without a window grow */
        size_t growth = size.token_bytes - size.window_token_bytes;
        *tokens = growth ? widest + (int64_t)((memory - size.exact_bytes) / growth) : WH_UNLIMITED;
        return WH_OK;
    }
    int fits = 0, too_long = widest;
    while (too_long - fits > 1) {
        int middle = fits + (too_long - fits) / 2;
        WH_TRY(measure_sequence(config, workload, middle, &size));
        *(size.exact_bytes <= memory ? &fits : &too_long) = middle;
    }
    *tokens = fits;
    return WH_OK;
}

wh_status wh_capacity_of(const wh_model_config *config, const wh_workload *workload, int64_t memory,
                         wh_capacity *fit) {
    size_t room = wh_max(memory, 0);
    wh_cache_size size;
    WH_TRY(measure_sequence(config, workload, workload->tokens, &size));
    fit->sequences = (int64_t)(room / size.exact_bytes);
    return longest_sequence(config, workload, room / workload->batch, &fit->tokens);
}
