/* What a wh_model holds. */
#ifndef WH_MODEL_MODEL_H
#define WH_MODEL_MODEL_H

#include "model/weights.h"
#include "writehead/model.h"

struct wh_model {
    wh_checkpoint *checkpoint;
    wh_architecture architecture;
    int32_t *stop_ids;
    wh_weights *weights; /* NULL until the model is loaded */
    wh_model_info info;
    void (*load_progress)(void *context, int64_t done, int64_t total);
    void *progress_context;
    bool identify;
    uint64_t config_hash;
    char identity[128];
};

static inline wh_status wh_model_check_loaded(const wh_model *model) {
    WH_REQUIRE(model);
    if (model->weights) return WH_OK;
    return WH_FAIL(WH_INVALID, "the model has no weights yet; call wh_model_load first");
}

/* Checks that the model has each of ids[count]. `name` says whose they are, for the message. */
wh_status wh_model_check_ids(const wh_model *model, const char *name, const int32_t *ids,
                             size_t count);

#endif
