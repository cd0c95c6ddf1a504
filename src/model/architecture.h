/* Everything that config.json says about a model's arithmetic. */
#ifndef WH_MODEL_ARCHITECTURE_H
#define WH_MODEL_ARCHITECTURE_H

#include "kernels/rows.h"
#include "model/family.h"

typedef struct wh_architecture {
    const wh_family *family;
    int layers, hidden, heads, kv_heads, head_dim, mlp_width, vocabulary, context;
    float epsilon;
    wh_activation activation;
    bool attention_bias, mlp_bias;
    bool tied;                         /* the head is the embedding table */
    bool declares_f32;                 /* the model is meant to run in f32, however it is stored */
    float frequencies[WH_MAX_DIM / 2]; /* [head_dim / 2], if the family has RoPE */
} wh_architecture;

/* Refuses, by name, a setting that would change the output and is not implemented. */
wh_status wh_architecture_read(const wh_config *config, wh_architecture *architecture);

#endif
