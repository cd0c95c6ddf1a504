/* Puts a model's sizes together, and bounds a decode step by its bytes and its operations. */
#include <stdlib.h>

#include "base/memory.h"
#include "base/sizes.h"
#include "nn/linear.h"
#include "planner/planner.h"

static bool are_alike(const wh_layer_config *a, const wh_layer_config *b) {
    return a->cache == b->cache && a->recurrent == b->recurrent &&
           (a->type == WH_LAYER_CROSS) == (b->type == WH_LAYER_CROSS) && a->heads == b->heads &&
           a->kv_heads == b->kv_heads && a->head_dim == b->head_dim &&
           a->value_dim == b->value_dim && a->latent == b->latent && a->window == b->window &&
           a->chunked == b->chunked;
}

static wh_status group_layers(wh_estimate *e) {
    const wh_model_config *config = &e->config;
    e->groups = wh_calloc(config->layer_count, sizeof *e->groups, "a model's layers");
    if (!e->groups) return WH_NO_MEMORY;
    for (int i = 0; i < config->layer_count; i++) {
        wh_alike_layers *group = e->groups;
        while (group->layer && !are_alike(group->layer, &config->layers[i])) group++;
        e->group_count += !group->layer;
        *group = (wh_alike_layers){&config->layers[i], group->count + 1};
    }
    return WH_OK;
}

static wh_status size_alternative(wh_estimate *e, wh_variant kind) {
    wh_alternative *other = &e->alternatives[kind];
    WH_TRY(wh_config_as_variant(&e->config, kind, &other->config));
    wh_workload workload = e->workload;
    for (int type = 0; other->config.layer_count && type < WH_TYPES; type++) {
        if (!wh_serves(type, WH_FOR_PAGES)) continue;
        workload.type = workload.value_type = type;
        wh_status status = wh_footprint_of(&other->config, &workload, &other->footprints[type]);
        if (status != WH_OK)
            return WH_FAIL(status, "as %s in %s, %s", wh_variant_name(kind), wh_type_name(type),
                           wh_last_error());
        WH_TRY(wh_capacity_of(&other->config, &workload, e->memory, &other->fits[type]));
    }
    return WH_OK;
}

/* Q K^T and P V in every layer, for the last token of each sequence. */
static wh_status count_attention(const wh_model_config *config, const wh_workload *workload,
                                 wh_work *work) {
    wh_workload dense = *workload;
    dense.sketched = false;
    for (int i = 0; i < config->layer_count; i++) {
        wh_layer_config layer = config->layers[i];
        if (layer.cache == WH_NO_CACHE) continue;
        layer.cache = WH_OWN_CACHE; /* a layer that borrows a cache reads it again */
        wh_footprint read;
        WH_TRY(
            wh_footprint_of(&(wh_model_config){.layer_count = 1, .layers = &layer}, &dense, &read));
        double keys =
            (double)(layer.window ? wh_min(workload->tokens, layer.window) : workload->tokens);
        work->bytes += (double)read.total_bytes;
        work->operations +=
            2 * keys * workload->batch * layer.heads * (layer.head_dim + layer.value_dim);
    }
    return WH_OK;
}

/* The weights are read once for the whole batch. */
static void count_weights(wh_estimate *e, wh_work *work) {
    wh_parameters p = e->config.parameters;
    int batch = e->workload.batch;
    if (!e->weight_bytes)
        e->weight_bytes = (int64_t)wh_weight_bytes(e->weight_type, (size_t)p.total);
    if (p.total == 0) p.total = (double)e->weight_bytes / wh_type_bytes(e->weight_type);
    work->bytes = (double)e->weight_bytes * (wh_parameters_active(&p, batch) / p.total);
    work->operations = 2 * wh_parameters_active(&p, 1) * batch;
}

static void bound_time(wh_step_part *part) {
    double reading = part->work.bytes / part->rates.bytes;
    double arithmetic =
        part->rates.operations > 0 ? part->work.operations / part->rates.operations : 0;
    part->bytes_bind = reading >= arithmetic;
    part->seconds = part->bytes_bind ? reading : arithmetic;
}

wh_status wh_estimate_complete(wh_estimate *e) {
    const wh_model_config *config = &e->config;
    WH_TRY(group_layers(e));
    WH_TRY(wh_footprint_of(config, &e->workload, &e->footprint));
    for (wh_variant kind = 0; kind < WH_VARIANTS; kind++) WH_TRY(size_alternative(e, kind));
    if (e->weight_type) count_weights(e, &e->parts[WH_STEP_WEIGHTS].work);
    WH_TRY(count_attention(config, &e->workload, &e->parts[WH_STEP_ATTENTION].work));
    for (wh_step_part *part = e->parts; part < e->parts + WH_STEP_PARTS; part++) {
        if (part->rates.bytes > 0) bound_time(part);
        e->step_seconds += part->seconds;
    }
    WH_TRY(wh_capacity_of(config, &e->workload, e->memory, &e->fit));
    return wh_capacity_of(config, &e->workload, e->memory - e->weight_bytes, &e->fit_after_weights);
}

void wh_estimate_free(wh_estimate *e) {
    for (wh_variant kind = 0; kind < WH_VARIANTS; kind++)
        wh_model_config_free(&e->alternatives[kind].config);
    free(e->groups);
    wh_model_config_free(&e->config);
}
