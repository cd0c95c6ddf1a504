/* Sizes an outline's cache with the allocator's own arithmetic. */
#include "planner/planner.h"

#include <stdlib.h>

#include "base/memory.h"
#include "kernels/panel.h"

/* ---- Kinds ---- */

const char *wh_variant_name(wh_variant kind) {
    static const char *const names[WH_VARIANTS] = {"MHA", "GQA", "MQA", "MLA"};
    return names[kind];
}

wh_variant wh_variant_of(const wh_layer_outline *layer) {
    if (layer->latent) return WH_MLA;
    return layer->kv_heads == layer->heads ? WH_MHA : layer->kv_heads == 1 ? WH_MQA : WH_GQA;
}

/* The usual count, or the nearest below it that divides the heads into real groups; else 1. */
static int grouped_kv_heads(int heads) {
    int kv_heads = (int)wh_max(1, wh_min(WH_USUAL_KV_HEADS, heads / 2));
    while (heads % kv_heads) kv_heads--;
    return kv_heads;
}

static void change_kind(wh_layer_outline *layer, wh_variant kind, const wh_latent_outline *latent) {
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

wh_status wh_outline_as_kind(const wh_outline *outline, wh_variant kind, wh_outline *variant) {
    *variant = (wh_outline){0};
    variant->layers = wh_calloc(outline->layer_count, sizeof *variant->layers, "a model's layers");
    if (!variant->layers) return WH_NO_MEMORY;
    bool own = wh_variant_of(wh_typical_layer(outline)) == kind;
    for (int i = 0; i < outline->layer_count; i++) {
        wh_layer_outline *layer = &variant->layers[i];
        *layer = outline->layers[i];
        if (!own && layer->kind != WH_LAYER_UNCACHED) change_kind(layer, kind, &outline->latent);
    }
    variant->layer_count = outline->layer_count;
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

static wh_status measure_sequence(const wh_outline *outline, const wh_workload *workload,
                                  int tokens, wh_cache_size *size) {
    wh_cache_desc desc;
    wh_status status =
        wh_outline_describe_cache(outline, workload->type, workload->value_type, &desc);
    if (status == WH_OK) status = wh_cache_measure(&desc, tokens, workload->step_tokens, size);
    for (int i = 0; status == WH_OK && i < desc.layers; i++) {
        size_t padding = token_padding(&desc.shapes[i]);
        int window = desc.windows[i];
        size->token_bytes -= padding;
        size->window_token_bytes -= window ? padding : 0;
        size->exact_bytes -= padding * (window ? wh_min(tokens, window) : tokens);
    }
    wh_outline_free_cache_desc(&desc);
    return status;
}

wh_status wh_footprint_of(const wh_outline *outline, const wh_workload *workload,
                          wh_footprint *footprint) {
    wh_cache_size size;
    WH_TRY(measure_sequence(outline, workload, workload->tokens, &size));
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

static wh_status longest_sequence(const wh_outline *outline, const wh_workload *workload,
                                  size_t memory, int64_t *tokens) {
    int widest = 0;
    for (int i = 0; i < outline->layer_count; i++)
        widest = (int)wh_max(widest, outline->layers[i].window);
    wh_cache_size size;
    WH_TRY(measure_sequence(outline, workload, widest, &size));
    if (size.exact_bytes <= memory) { /* from here on, only the layers without a window grow */
        size_t growth = size.token_bytes - size.window_token_bytes;
        *tokens = growth ? widest + (int64_t)((memory - size.exact_bytes) / growth) : WH_UNLIMITED;
        return WH_OK;
    }
    int fits = 0, too_long = widest;
    while (too_long - fits > 1) {
        int middle = fits + (too_long - fits) / 2;
        WH_TRY(measure_sequence(outline, workload, middle, &size));
        *(size.exact_bytes <= memory ? &fits : &too_long) = middle;
    }
    *tokens = fits;
    return WH_OK;
}

wh_status wh_capacity_of(const wh_outline *outline, const wh_workload *workload, int64_t memory,
                         wh_capacity *fit) {
    size_t room = wh_max(memory, 0);
    wh_cache_size size;
    WH_TRY(measure_sequence(outline, workload, workload->tokens, &size));
    fit->sequences = (int64_t)(room / size.exact_bytes);
    return longest_sequence(outline, workload, room / workload->batch, &fit->tokens);
}
