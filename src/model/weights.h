/* A model's weights, in the kernels' layout. */
#ifndef WH_MODEL_WEIGHTS_H
#define WH_MODEL_WEIGHTS_H

#include "model/tensors.h"

typedef struct wh_block {
    wh_norm attention_norm, mlp_norm;
    wh_layer *attention;
    wh_linear *up; /* in a gated MLP, the gate's outputs and then its own */
    wh_linear *down;
} wh_block;

typedef struct wh_weights {
    wh_linear *embedding; /* [vocabulary][hidden] */
    wh_linear *positions; /* [context][hidden], or NULL */
    wh_linear *head;      /* [vocabulary][hidden]; it is the embedding if they are tied */
    wh_norm final_norm;
    size_t bytes;
    int layers;
    wh_block blocks[];
} wh_weights;

/* Copies the tensors as `type`. Each leaves the resident set once it is packed. */
wh_status wh_weights_create(const wh_architecture *architecture, const wh_tensors *tensors,
                            wh_type type, int threads, wh_weights **weights);
void wh_weights_destroy(wh_weights *weights);

#endif
