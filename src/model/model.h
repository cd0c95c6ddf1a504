/* What a wh_model holds. */
#ifndef WH_MODEL_MODEL_H
#define WH_MODEL_MODEL_H

#include "model/generation.h"
#include "model/tokenizer_config.h"
#include "model/weights.h"
#include "writehead/model.h"

struct wh_model {
    wh_checkpoint *checkpoint;
    wh_config config; /* config.json */
    wh_architecture architecture;
    wh_generation generation;
    wh_tokenizer_config tokenizer_config; /* through wh_model_get_tokenizer_config */
    /* Whether info has the tokenizer's start and end tokens. A caller that never generates may set
     * it, so that wh_model_load does not look for them. */
    bool knows_tokenizer;
    wh_tokenizer *spare_tokenizer; /* opened for them, and kept for wh_model_open_tokenizer */
    wh_weights *weights;           /* NULL until the model is loaded */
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

/* For wh_model_load: finds the tokenizer's start and end tokens, if nobody has opened it yet. */
wh_status wh_model_complete_stop_ids(wh_model *model);

/* Checks that the model has each of ids[count]. `name` says whose they are, for the message. */
wh_status wh_model_check_ids(const wh_model *model, const char *name, const int32_t *ids,
                             size_t count);

#endif
