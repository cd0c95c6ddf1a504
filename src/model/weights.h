/* A model's weights, in the kernels' layout. */
#ifndef WH_MODEL_WEIGHTS_H
#define WH_MODEL_WEIGHTS_H

#include "model/tensors.h"

/* A norm that the family lacks has no weight. */
typedef struct wh_block {
    wh_norm attention_norm, attention_output_norm, mlp_norm, mlp_output_norm;
    wh_layer *attention;
    wh_feed_forward feed_forward;
} wh_block;

typedef struct wh_weights {
    wh_arena arena;             /* holds every matrix, layer and norm */
    const wh_linear *embedding; /* [vocabulary][hidden] */
    const wh_linear *positions; /* [context][hidden], or NULL */
    const wh_linear *head;      /* [vocabulary][hidden]; it is the embedding if they are tied */
    wh_norm final_norm;
    size_t bytes;
    int layers;
    wh_block blocks[];
} wh_weights;

/* A layer's attention, without its weights. It borrows from the architecture. */
wh_layer_desc wh_describe_attention(const wh_architecture *a, int layer);

/* Copies the tensors as the store says, but into an arena of their own. */
wh_status wh_weights_create(const wh_architecture *architecture, wh_tensors *tensors,
                            wh_store store, wh_weights **weights);
void wh_weights_destroy(wh_weights *weights);

#endif
