/* What a wh_model holds. */
#ifndef WH_MODEL_MODEL_H
#define WH_MODEL_MODEL_H

#include "model/generation.h"
#include "model/weights.h"
#include "tokenizer/config.h"
#include "writehead/model.h"
#include "writehead/snapshot.h"

struct wh_model {
    wh_checkpoint *checkpoint;
    wh_config config; /* config.json */
    wh_architecture architecture;
    wh_generation generation;
    wh_tokenizer_config tokenizer_config; /* read when it is first needed */
    /* Whether info has the tokenizer's start and end tokens. A caller that never generates may set
     * it, so that wh_model_load does not look for them. */
    bool knows_tokenizer;
    wh_tokenizer *spare_tokenizer; /* opened for them, and kept for wh_model_open_tokenizer */
    wh_weights *weights;           /* NULL until the model is loaded */
    wh_model_info info;
    wh_model_desc desc; /* without the name, which the caller may have freed */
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

/* ---- Keys with a large bias ---- */

/* The checkpoint's own type, or f32 if that would round the keys too coarsely. */
wh_type wh_default_key_type(const wh_architecture *a, const wh_tensors *tensors);

typedef enum wh_key_bias { WH_KEY_BIAS_SMALL, WH_KEY_BIAS_LARGE, WH_KEY_BIAS_UNKNOWN } wh_key_bias;

/* Whether a checkpoint's keys default to f32 because of their bias. It downloads nothing, so the
 * answer is unknown for biases that are not on this machine. */
wh_key_bias wh_find_key_bias(wh_checkpoint *checkpoint, const wh_config *config);

/* Whether a snapshot is of this model, which was opened with `identify`, and has keys of the
 * checkpoint's 16-bit type where the default is f32. */
bool wh_snapshot_has_coarse_keys(const wh_snapshot *snapshot, const wh_model_info *model);

#endif
