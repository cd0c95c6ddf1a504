/* Opens, loads and destroys a model. */
#include "model/model.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/parallel.h"
#include "model/fit.h"
#include "model/identity.h"

/* generation_config.json has the last word on each id, but need not exist. */
static wh_status read_special_ids(wh_model *model, const wh_config *config) {
    static const char start[] = "bos_token_id", stop[] = "eos_token_id";
    wh_config generation;
    wh_status status = wh_config_read(model->checkpoint, "generation_config.json", &generation);
    if (status != WH_OK && status != WH_NOT_FOUND) return status;

    model->info.start_id = -1;
    status = wh_config_int(wh_config_get(&generation, start) ? &generation : config, start,
                           INT32_MIN, INT32_MAX, &model->info.start_id);
    if (status == WH_OK)
        status = wh_config_ids(wh_config_get(&generation, stop) ? &generation : config, stop,
                               &model->stop_ids, &model->info.stop_count);
    model->info.stop_ids = model->stop_ids;
    wh_config_close(&generation);
    return status;
}

static wh_status read_settings(wh_model *model, const wh_config *config) {
    const wh_architecture *a = &model->architecture;
    WH_TRY(wh_architecture_read(config, &model->architecture));
    model->info = (wh_model_info){
        .family = a->model_type,
        .layers = a->layers,
        .hidden = a->hidden,
        .heads = a->heads,
        .kv_heads = a->cache.shapes[0].kv_heads,
        .head_dim = a->cache.shapes[0].head_dim,
        .vocabulary = a->vocabulary,
        .context = a->context,
    };
    return read_special_ids(model, config);
}

static wh_status open_checkpoint(wh_model *model, const wh_model_desc *desc) {
    WH_TRY(
        wh_checkpoint_open(desc->name, desc->progress, desc->progress_context, &model->checkpoint));
    wh_config config;
    WH_TRY(wh_config_read(model->checkpoint, "config.json", &config));
    wh_status status = read_settings(model, &config);
    model->identify = desc->identify;
    model->load_progress = desc->load_progress;
    model->progress_context = desc->progress_context;
    if (status == WH_OK && model->identify) status = wh_hash_config(&config, &model->config_hash);
    wh_config_close(&config);
    return status;
}

wh_status wh_model_open(const wh_model_desc *desc, wh_model **model) {
    WH_REQUIRE(desc);
    WH_REQUIRE(desc->name);
    WH_REQUIRE(model);
    wh_model *made = wh_calloc(1, sizeof *made, "a model");
    if (!made) return WH_NO_MEMORY;
    wh_status status = open_checkpoint(made, desc);
    if (status == WH_OK) *model = made;
    else wh_model_destroy(made);
    return status;
}

void wh_model_destroy(wh_model *model) {
    if (!model) return;
    wh_weights_destroy(model->weights);
    wh_architecture_free(&model->architecture);
    wh_checkpoint_destroy(model->checkpoint);
    free(model->stop_ids);
    free(model);
}

const wh_model_info *wh_model_get_info(const wh_model *model) { return &model->info; }

wh_status wh_model_check_ids(const wh_model *model, const char *name, const int32_t *ids,
                             size_t count) {
    if (count && !ids) return WH_FAIL(WH_INVALID, "%s is NULL", name);
    for (size_t i = 0; i < count; i++)
        if (ids[i] < 0 || ids[i] >= model->info.vocabulary)
            return WH_FAIL(WH_INVALID, "%s has token %d, but the model's vocab_size is %d", name,
                           ids[i], model->info.vocabulary);
    return WH_OK;
}

static wh_status check_fit(const wh_model *model, wh_type type) {
    return wh_check_fit(wh_checkpoint_name(model->checkpoint), model->architecture.parameters.total,
                        type, wh_available_memory());
}

typedef struct loading {
    const wh_model *model;
    int64_t done, total; /* weights */
} loading;

/* The call with done == total waits for the end, as the total can be short of a tied table. */
static void report_packed(void *context, int64_t weights) {
    loading *l = context;
    l->done += weights;
    if (l->done < l->total) l->model->load_progress(l->model->progress_context, l->done, l->total);
}

static wh_status pack(wh_model *model, const wh_tensors *tensors, wh_type type, int threads) {
    const wh_architecture *a = &model->architecture;
    wh_type checkpoint_type = a->declared_type == WH_F32 ? WH_F32 : tensors->type;
    if (!type) type = checkpoint_type;
    WH_TRY(check_fit(model, type));
    loading l = {model, .total = (int64_t)a->parameters.total};
    wh_store store = {NULL, type, threads, model->load_progress ? report_packed : NULL, &l};
    wh_weights *weights;
    WH_TRY(wh_weights_create(a, tensors, store, &weights));
    if (model->load_progress) model->load_progress(model->progress_context, l.total, l.total);
    model->weights = weights;
    model->info.checkpoint_type = checkpoint_type;
    model->info.weight_type = type;
    model->info.weight_bytes = weights->bytes;
    return WH_OK;
}

static void set_identity(wh_model *model, uint64_t weights_hash) {
    snprintf(model->identity, sizeof model->identity,
             "%s, config %016" PRIx64 ", weights %016" PRIx64 " as %s", model->info.family,
             model->config_hash, weights_hash, wh_type_name(model->info.weight_type));
    model->info.identity = model->identity;
}

wh_status wh_model_load(wh_model *model, wh_type weight_type, int threads) {
    WH_REQUIRE(model);
    if (model->weights) return WH_FAIL(WH_INVALID, "the model is loaded already");
    WH_TRY(wh_resolve_threads(threads, &threads));
    /* Until the tensors are fetched, their type is a guess. None is smaller than 16 bits. */
    wh_type likely = weight_type ? weight_type : model->architecture.declared_type;
    WH_TRY(wh_resolve_weight_type(likely ? likely : WH_BF16, &likely));
    /* Tensors that are at hand first get to show that the config's sizes are wrong. */
    if (!wh_checkpoint_has_locally(model->checkpoint, "model.safetensors"))
        WH_TRY(check_fit(model, likely));

    wh_safetensors *store;
    WH_TRY(wh_safetensors_open(model->checkpoint, &store));
    wh_tensors tensors;
    wh_status status = wh_tensors_find(&model->architecture, store, &tensors);
    uint64_t hash = 0;
    if (status == WH_OK && model->identify) status = wh_hash_weights(store, threads, &hash);
    if (status == WH_OK) status = pack(model, &tensors, weight_type, threads);
    if (status == WH_OK && model->identify) set_identity(model, hash);
    if (status == WH_CORRUPT)
        wh_set_error("%s: %s", wh_checkpoint_name(model->checkpoint), wh_last_error());
    wh_tensors_free(&tensors);
    wh_safetensors_destroy(store);
    return status;
}

wh_status wh_model_describe_cache(const wh_model *model, wh_type type, wh_type value_type,
                                  wh_cache_desc *desc) {
    WH_REQUIRE(model);
    WH_REQUIRE(desc);
    if (!type) WH_TRY(wh_model_check_loaded(model));
    const wh_cache_desc *own = &model->architecture.cache;
    *desc = (wh_cache_desc){own->layers, .shape = own->shapes[0], .windows = own->windows};
    desc->shape.type = type ? type : model->info.checkpoint_type;
    desc->shape.value_type = value_type;
    return WH_OK;
}

wh_status wh_model_create_cache(const wh_model *model, wh_type type, wh_type value_type,
                                int64_t max_tokens, wh_cache **cache) {
    WH_TRY(wh_model_check_loaded(model));
    wh_cache_desc desc;
    WH_TRY(wh_model_describe_cache(model, type, value_type, &desc));
    desc.max_tokens = max_tokens;
    return wh_cache_create(&desc, cache);
}
