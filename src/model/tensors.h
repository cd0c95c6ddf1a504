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
    wh_stored_tensor stored; /* what part.weight points into */
} wh_module;

typedef struct wh_block_tensors {
    wh_module attention_norm, q, k, v, o;
    wh_module mlp_norm, gate, up, down;
} wh_block_tensors;

typedef struct wh_tensors {
    wh_module embedding, positions, final_norm;
    wh_module head;           /* absent if it is the embedding table */
    wh_block_tensors *blocks; /* [layers] */
    wh_type type;             /* the one type of the matrices, or else f32 */
} wh_tensors;

/* The tensors borrow the store. The caller frees tensors->blocks, even after a failure. */
wh_status wh_tensors_find(const wh_architecture *architecture, const wh_safetensors *store,
                          wh_tensors *tensors);

static inline bool wh_module_exists(const wh_module *module) { return module->part.outputs > 0; }

#endif
