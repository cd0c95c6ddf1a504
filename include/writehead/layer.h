/* A whole attention layer:  y = W_O attention(rope(W_Q x), rope(W_K x), W_V x).
 *
 * W_K and W_V have kv_heads heads: one is MQA, as many as W_Q is MHA. A layer never changes once
 * it is created, so threads may share it. A step is used by one thread at a time. */
#ifndef WRITEHEAD_LAYER_H
#define WRITEHEAD_LAYER_H

#include "writehead/attention.h"

#define WH_MAX_FEATURES (1 << 24) /* inputs or outputs of one projection */

/* A borrowed [outputs][inputs] matrix, as torch.nn.Linear stores it, and its optional bias.
 * Strides count elements. Neither pointer needs alignment. */
typedef struct wh_weight {
    const void *data;
    wh_type type;
    int64_t output_stride; /* 0: inputs */
    int64_t input_stride;  /* 0: 1. One of the two strides must be 1. */
    const void *bias;      /* [outputs], or NULL */
    wh_type bias_type;     /* 0: type */
} wh_weight;

typedef enum wh_rope_style {
    WH_ROPE_NONE = 0,
    WH_ROPE_HALF,        /* pair i is dimensions i and i + dims / 2, as in Llama */
    WH_ROPE_INTERLEAVED, /* pair i is dimensions 2i and 2i + 1, as in GPT-J */
} wh_rope_style;

/* Pair i of a token at position p turns by p * frequencies[i] radians. */
typedef struct wh_rope {
    wh_rope_style style;
    int dims;                 /* the leading dimensions that turn; even. 0: head_dim */
    float theta;              /* 0: 10000 */
    const float *frequencies; /* [dims / 2]; NULL: theta ^ (-2i / dims) */
} wh_rope;

typedef struct wh_layer_desc {
    int hidden; /* width of x and y */
    int heads;
    int kv_heads; /* 0: heads */
    int head_dim; /* 0: hidden / heads */

    wh_weight q;    /* [heads * head_dim][hidden] */
    wh_weight k, v; /* [kv_heads * head_dim][hidden] */
    wh_weight o;    /* [hidden][heads * head_dim] */
    /* The type that the layer keeps its weights in; 0: q.type. With bf16 weights on a CPU that has
     * bf16 products, each projection's input is rounded to bf16. */
    wh_type weight_type;

    wh_rope rope;
    float scale; /* 0: 1 / sqrt(head_dim) */
    int threads; /* for packing the weights */
} wh_layer_desc;

typedef struct wh_layer wh_layer;

/* Copies the weights into the kernels' layout; the caller's may be freed afterwards. */
WH_API wh_status wh_layer_create(const wh_layer_desc *desc, wh_layer **layer);
WH_API void wh_layer_destroy(wh_layer *layer);

/* One pass of a batch through any number of like layers: its plan, angles and scratch memory. */
typedef struct wh_step wh_step;

typedef struct wh_step_desc {
    int batch;                   /* 0: 1 */
    int tokens;                  /* new tokens of each sequence, unless token_counts is given */
    const int32_t *token_counts; /* [batch] */
    /* [batch]: the tokens continue these sequences, and join them. With a bf16 cache the queries
     * are rounded to bf16 too. NULL: no cache; the tokens start at position 0 and see each other.
     */
    wh_sequence *const *sequences;
    bool causal;
    int threads;
} wh_step_desc;

WH_API wh_status wh_step_create(wh_step **step);
WH_API void wh_step_destroy(wh_step *step);

/* Readies the step for layers with the sizes, RoPE and scale of `like`. The sequences must stay
 * alive while the step is in use. After a failure the step must be prepared again. */
WH_API wh_status wh_step_prepare(wh_step *step, const wh_layer *like, const wh_step_desc *desc);

/* x and y are [all tokens of the batch][hidden], and may be the same array. With a cache, the new
 * keys and values are appended to its layer cache_layer. */
WH_API wh_status wh_layer_forward(const wh_layer *layer, wh_step *step, int cache_layer,
                                  const float *x, float *y);

#endif
