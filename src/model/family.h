/* What sets one family of models apart from another. */
#ifndef WH_MODEL_FAMILY_H
#define WH_MODEL_FAMILY_H

#include "checkpoint/config.h"
#include "writehead/layer.h"

/* The family's spellings in config.json. NULL: it has no such setting. */
typedef struct wh_config_keys {
    const char *layers, *hidden, *heads, *kv_heads, *head_dim, *mlp_width, *context;
    const char *epsilon, *activation, *attention_bias, *mlp_bias;
} wh_config_keys;

/* The family's modules; their tensors add ".weight" or ".bias". NULL: it has no such module. */
typedef struct wh_tensor_names {
    const char *head;
    /* Goes before all the names below, except in a checkpoint that was saved without its head. */
    const char *prefix;
    const char *embedding, *positions, *final_norm;
    /* Goes, with the layer's number, before all the names below. */
    const char *layer;
    const char *attention_norm, *q, *k, *v, *o;
    const char *qkv; /* in place of q, k and v: all their outputs, in that order */
    const char *mlp_norm, *gate, *up, *down;
} wh_tensor_names;

typedef struct wh_family {
    const char *model_type;
    const wh_config_keys *keys;
    const wh_tensor_names *names;

    bool layer_norm; /* with a bias; otherwise RMSNorm */
    bool transposed; /* the layers' matrices are stored [inputs][outputs] */
    wh_rope_style rope;

    /* What transformers assumes where config.json is silent. */
    struct {
        int context;
        int mlp_ratio; /* of the MLP's width to hidden; 0: the width must be given */
        double epsilon;
        const char *activation;
        bool biases, tied;
    } defaults;
} wh_family;

/* The family that the config's model_type names. */
wh_status wh_family_find(const wh_config *config, const wh_family **family);

#endif
