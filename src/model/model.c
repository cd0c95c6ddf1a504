/* Opens and destroys a model. */
#include "model/model.h"

#include <stdlib.h>

#include "base/memory.h"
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
