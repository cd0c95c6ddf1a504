/* Which matrices each model type has, beyond what its outline says. */
#ifndef WH_MODEL_LAYOUTS_H
#define WH_MODEL_LAYOUTS_H

/* Each is a departure from Llama. */
enum {
    WH_TIED = 1 << 0,      /* by default, the head is the embedding table */
    WH_POSITIONS = 1 << 1, /* a learned table of positions */
    WH_UNGATED = 1 << 2,   /* an MLP has two matrices, not three */
    WH_FOURFOLD = 1 << 3,  /* by default, it is four times as wide as the model */
    WH_HALVED = 1 << 4,    /* intermediate_size is the width of its gate and its input together */
    WH_TRIMMED = 1 << 5,   /* block_auto_adjust_ff_dim takes a third off that width */
    WH_ATTENTION_GATE = 1 << 6, /* a second matrix of the queries' size */
    WH_EXPERTS = 1 << 7,        /* layers may have routed experts in place of the MLP */
    WH_EXPERTS_BESIDE = 1 << 8, /* or beside it */
    WH_ONE_PART = 1 << 9,       /* a layer has either attention, a recurrence or an MLP */
    WH_LAYER_INPUTS = 1 << 10,  /* each layer has an embedding table of its own */
    WH_ALTERNATING = 1 << 11,   /* Gemma 3n's several residual streams */
};

/* What a recurrent layer is. */
typedef enum wh_recurrence {
    WH_NO_RECURRENCE,
    WH_MAMBA,
    WH_MAMBA2,
    WH_DELTA_NET,
    WH_KIMI_DELTA,
    WH_LIGHTNING,
    WH_SHORT_CONVOLUTION,
    WH_GATED_LRU,
} wh_recurrence;

typedef struct wh_layout {
    const char *const *types;
    unsigned traits;
    wh_recurrence recurrence;
    /* Defaults: of the sizes, for the types that are commonly nested; and of a model with experts.
     */
    int vocabulary, mlp_width;
    int dense_layers, shared_experts;
} wh_layout;

/* type is an outline's known_type. NULL if its layout is not known. */
const wh_layout *wh_layout_find(const char *type);

#endif
