/* What sets one family of models apart from another. */
#ifndef WH_MODEL_FAMILY_H
#define WH_MODEL_FAMILY_H

#include "checkpoint/config.h"
#include "writehead/layer.h"

/* The family's spellings in config.json, beyond those of its outline. NULL: it has no such
 * setting. */
typedef struct wh_config_keys {
    const char *vocabulary, *mlp_width, *epsilon, *activation;
    const char *qkv_bias, *o_bias, *mlp_bias;
} wh_config_keys;

/* The family's modules; their tensors add ".weight" or ".bias". NULL: it has no such module. */
typedef struct wh_model_names {
    const char *head;
    /* Goes before all the names below, except in a checkpoint that was saved without its head. */
    const char *prefix;
    const char *embedding, *positions, *final_norm;
    const char *layer; /* goes, with the layer's number, before the names of a layer's modules */
} wh_model_names;

typedef struct wh_norm_names {
    const char *attention, *mlp;               /* of their inputs */
    const char *attention_output, *mlp_output; /* before they join the residual */
    const char *q, *k;                         /* of each head */
} wh_norm_names;

typedef struct wh_attention_names {
    const char *q, *k, *v, *o;
    const char *qkv; /* in place of q, k and v */
    /* MLA. With a bottleneck for the queries, q_up stands for q. */
    const char *kv_down, *kv_norm, *kv_up, *q_down, *q_norm, *q_up;
} wh_attention_names;

typedef struct wh_mlp_names {
    const char *scope; /* goes before the names below */
    const char *gate, *up, *down;
    const char *gate_up; /* in place of gate and up: their outputs, in that order */
    /* In a layer with experts, the last two go before the names of an MLP. router_bias is a whole
     * tensor's name, and the experts may also be stacked, as two tensors without ".weight". */
    const char *router, *router_bias, *stacked_gate_up, *stacked_down, *experts, *shared_experts;
} wh_mlp_names;

/* What config.json may change, with the values that transformers assumes where it is silent. */
typedef struct wh_traits {
    bool layer_norm; /* with a bias; otherwise RMSNorm */
    /* qkv holds each KV head's queries, key and value in turn; otherwise Q, then K, then V. */
    bool fused_by_group;
    bool parallel; /* attention and the MLP both read the layer's input */
    bool alibi;
    wh_rope_style rope;
    bool qkv_bias, o_bias, mlp_bias;
    bool tied; /* the head is the embedding table */
} wh_traits;

struct wh_architecture;

typedef struct wh_family {
    const char *model_types[4]; /* ends with NULL */
    const wh_config_keys *keys;
    const wh_model_names *model;
    const wh_norm_names *norms;
    const wh_attention_names *attention;
    const wh_mlp_names *mlp;

    wh_traits traits;
    bool transposed;       /* the layers' matrices are stored [inputs][outputs] */
    bool windowed;         /* its layers may have a window */
    bool offset_norms;     /* a norm multiplies by 1 + its weight */
    bool scaled_embedding; /* by sqrt(hidden) */
    bool gelu_is_tanh;     /* its configs say "gelu" for the tanh form */
    double rope_fraction;  /* the default of partial_rotary_factor; 0: it has no such setting */

    struct {
        double epsilon;
        const char *activation;
        /* The sizes must be given where these are 0. */
        int vocabulary, mlp_width, mlp_ratio; /* of the MLP's width to hidden */
    } defaults;

    /* Runs last, and reads RoPE and the settings that only this family has. NULL: neither. */
    wh_status (*read)(const wh_config *config, struct wh_architecture *architecture);
} wh_family;

/* The family that the config's model_type names, and the table's own copy of that name. */
wh_status wh_family_find(const wh_config *config, const wh_family **family,
                         const char **model_type);

#endif
