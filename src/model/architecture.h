/* Everything that config.json says about a model's arithmetic. */
#ifndef WH_MODEL_ARCHITECTURE_H
#define WH_MODEL_ARCHITECTURE_H

#include <limits.h>

#include "model/family.h"
#include "model/parameters.h"
#include "model/rope.h"
#include "nn/feed_forward.h"

/* A model's layers differ in their attention only by this. */
typedef enum wh_reach { WH_GLOBAL, WH_WINDOWED, WH_REACHES } wh_reach;

typedef struct wh_architecture {
    const wh_family *family;
    const char *model_type;
    wh_traits traits;
    const wh_norm_names *norms;

    int layers, hidden, vocabulary, context;
    int heads, kv_heads, head_dim, value_dim; /* in MLA, as if keys and values were expanded */
    wh_latent_outline latent;
    float scale; /* 0: 1 / sqrt(head_dim) */
    wh_rope_settings rope[WH_REACHES];
    wh_cache_desc cache; /* each layer's shape and window */

    int dense_layers; /* the first ones; the others are sparse: they have experts */
    wh_feed_forward_shape dense, sparse;

    char weights_file[NAME_MAX + 1]; /* "" unless the config names one */
    wh_parameters parameters;
    float epsilon;
    wh_type declared_type; /* or 0. If it is f32, the model runs in f32 however it is stored. */
} wh_architecture;

#define WH_QUANTIZED_RULE                                                                          \
    "quantised checkpoints are not supported; use the model's F32, F16 or BF16 weights"

/* Refuses, by name, a setting that would change the output and is not implemented. The caller
 * frees the architecture, even after a failure. */
wh_status wh_architecture_read(const wh_config *config, wh_architecture *architecture);
void wh_architecture_free(wh_architecture *architecture);

static inline wh_reach wh_reach_of(const wh_architecture *a, int layer) {
    return a->cache.windows[layer] ? WH_WINDOWED : WH_GLOBAL;
}

static inline const wh_feed_forward_shape *wh_feed_forward_of(const wh_architecture *a, int layer) {
    return layer < a->dense_layers ? &a->dense : &a->sparse;
}

#endif
