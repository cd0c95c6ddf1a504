/* A checkpoint's tensors, found by their family's names and checked against the architecture. */
#ifndef WH_MODEL_TENSORS_H
#define WH_MODEL_TENSORS_H

#include "checkpoint/safetensors.h"
#include "layer/linear.h"
#include "model/architecture.h"

/* A matrix or a norm's vector, with its bias. A zeroed one is a module that the family lacks. */
typedef struct wh_module {
    wh_linear_part part;
    int inputs;
} wh_module;

typedef struct wh_attention_tensors {
    wh_module q, k, v, o, q_norm, k_norm;
    int group_stride;                                       /* as in wh_layer_desc */
    wh_module kv_down, kv_norm, kv_up, q_down, q_down_norm; /* MLA */
} wh_attention_tensors;

typedef struct wh_mlp_tensors {
    wh_module gate, up, down;
} wh_mlp_tensors;

typedef struct wh_block_tensors {
    wh_module attention_norm, attention_output_norm, mlp_norm, mlp_output_norm;
    wh_attention_tensors attention;
    wh_mlp_tensors shared;
    wh_module router, router_bias;
    wh_mlp_tensors *experts; /* [experts] */
} wh_block_tensors;

typedef struct wh_tensors {
    const wh_safetensors *store;
    wh_module embedding, positions, final_norm;
    wh_module head; /* absent if it is the embedding table */
    int layers;
    wh_block_tensors *blocks; /* [layers] */
    wh_type type;             /* the one type of the matrices, routers apart, or else f32 */
} wh_tensors;

/* The tensors borrow the store. The caller frees them, even after a failure. */
wh_status wh_tensors_find(const wh_architecture *architecture, const wh_safetensors *store,
                          wh_tensors *tensors);
void wh_tensors_free(wh_tensors *tensors);

/* Drops all of the store's files from the resident set. Each matrix is evicted as it is packed, but
 * reading one also maps the pages around it, which adds up over many small ones. */
void wh_tensors_evict(const wh_tensors *tensors);

static inline bool wh_module_exists(const wh_module *module) { return module->part.outputs > 0; }

#endif
