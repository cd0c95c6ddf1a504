/* What each model_type means where its config is silent. */
#ifndef WH_MODEL_OUTLINE_TYPES_H
#define WH_MODEL_OUTLINE_TYPES_H

#include "model/outline.h"

/* A layer's role, as one letter of a cycle. */
typedef enum wh_role {
    WH_ROLE_FULL = 'F',
    WH_ROLE_SLIDING = 'S',
    WH_ROLE_CHUNKED = 'C',
    WH_ROLE_RECURRENT = 'R',      /* Mamba, linear attention or a convolution */
    WH_ROLE_HYBRID = 'H',         /* recurrent and full */
    WH_ROLE_HYBRID_SLIDING = 'W', /* recurrent and sliding */
    WH_ROLE_CROSS = 'X',          /* attends to an image */
    WH_ROLE_MLP = 'M',
    WH_ROLE_EXPERTS = 'E',
    WH_ROLE_UNKNOWN = '?',
} wh_role;

enum {
    WH_SPARSE = 1 << 0,            /* even its own file may leave out sizes that are the defaults */
    WH_NO_GROUPS = 1 << 1,         /* has no setting for KV heads or their width */
    WH_MULTI_QUERY = 1 << 2,       /* multi_query defaults to true */
    WH_ROUTED_HEADS = 1 << 3,      /* each KV head has one query head for each chosen expert */
    WH_WIDE_HEADS = 1 << 4,        /* the heads together are twice as wide as hidden_size */
    WH_WIDE_FULL = 1 << 5,         /* full layers, the last among them, have global_head_dim */
    WH_TWIN_WINDOW_HEADS = 1 << 6, /* sliding layers have twice the KV heads */
    WH_TWIN_LAYERS = 1 << 7,       /* each of num_layers attends twice */
    WH_OPT_IN = 1 << 8,            /* use_sliding_window defaults to false */
    WH_FULL_FIRST = 1 << 9,        /* the first max_window_layers layers have no window */
    WH_FULL_LAST = 1 << 10,        /* only those have one */
    WH_BY_ROPE = 1 << 11,          /* no_rope_layers marks the layers that end a cycle, with 0 */
    WH_OWN_WINDOW_KEY = 1 << 12,   /* its window is not called sliding_window */
};

/* A number is 0 where the type has no default, or derives it from other keys. */
/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): in the order of the table */
typedef struct wh_model_type {
    const char *name; /* NULL: the type is not known */
    int layers, hidden, heads, kv_heads, head_dim, context, window;

    /* The roles that repeat through the layers, after any that stand before a '|'. NULL: the type
     * has no windows, and every layer attends. */
    const char *cycle;
    const char *period_key; /* sets the cycle's length: its first role repeats up to its last */
    unsigned traits;
    int max_window_layers, shared_layers;
} wh_model_type;

/* Whether transformers has a class for the type. A class ignores the keys of other families, which
 * conversions and merges leave behind; a model with code of its own may mean any of them. */
static inline bool wh_has_class(const wh_model_type *type) { return type->hidden > 0; }

/* Never NULL. */
const wh_model_type *wh_model_type_find(const char *name);

/* The type's default widths; all 0 unless it has MLA. */
wh_latent_outline wh_model_type_latent(const wh_model_type *type);

#endif
