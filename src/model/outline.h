/* A model's outline: its layers, heads and what each layer caches, read from any config.json.
 *
 * It covers many more models than can be run. The runner and the planner both take these values
 * from here, so they cannot disagree. */
#ifndef WH_MODEL_OUTLINE_H
#define WH_MODEL_OUTLINE_H

#include "checkpoint/config.h"
#include "writehead/cache.h"

typedef enum wh_layer_kind {
    WH_LAYER_CACHED,   /* attends to keys and values of its own */
    WH_LAYER_BORROWED, /* attends to those of an earlier layer */
    WH_LAYER_UNCACHED, /* keeps nothing for each token: recurrent, MLP or cross-attention */
} wh_layer_kind;

/* An uncached layer has no heads, widths or window. */
typedef struct wh_layer_outline {
    wh_layer_kind kind;
    bool recurrent; /* keeps a state of fixed size, beside or in place of attention */
    bool cross;     /* attends to an image in place of the text */
    bool experts;   /* is a block of experts and nothing else */
    int heads, kv_heads;
    /* As stored. In a latent layer, kv_heads is 1, head_dim is kv_lora_rank + qk_rope_head_dim,
     * and value_dim is kv_lora_rank. */
    int head_dim, value_dim;
    bool latent;
    int window;   /* the most tokens that a query sees, its own included. 0: all */
    bool chunked; /* the window does not slide, but starts afresh at each multiple of itself */
} wh_layer_outline;

/* The widths of an MLA model's projections. All are 0 in any other model. */
typedef struct wh_latent_outline {
    int query_rank; /* 0: queries are projected in one step */
    int kv_rank;
    int nope_dim, rope_dim; /* the two parts of a head's expanded key */
    int value_dim;          /* of a head's expanded value */
} wh_latent_outline;

typedef struct wh_outline {
    /* The object that describes the language model: the file's own, or one nested in it, such as
     * text_config. It and model_type are borrowed from the file's config. */
    wh_config text;
    const char *model_type; /* the text model's; "" if the config names none */
    const char *known_type; /* the name under which its defaults were found; NULL if none were */

    /* transformers saves every size of a model, but of a nested one only those that differ from
     * its type's. Elsewhere a missing size is a mistake, and no default stands in. */
    bool sizes_may_default;

    int layer_count;
    int hidden;   /* 0: the config gives only the heads' widths */
    int context;  /* 0: the config sets no limit */
    wh_type type; /* of dtype or torch_dtype; 0 unless that is f32, f16 or bf16 */
    wh_latent_outline latent;
    wh_layer_outline *layers; /* [layer_count] */

    json_t *assumed; /* an object: each key that the config lacks, with the default that was used */
    json_t *notes;   /* an array of sentences on memory that the outline does not account for */
} wh_outline;

/* Reads the outline, with the defaults that transformers has for the model_type. Refuses, by name,
 * a config whose cache it cannot account for. The caller frees it, even after a failure. */
wh_status wh_outline_read(const wh_config *config, wh_outline *outline);
void wh_outline_free(wh_outline *outline);

/* Fails if hidden is 0. A cache does not need it, but the weights do. */
wh_status wh_outline_require_hidden(const wh_outline *outline);

/* The cached layer whose heads most others have too. It stands for the model. */
const wh_layer_outline *wh_typical_layer(const wh_outline *outline);

/* wh_config_int, which records the default in `assumed` if it is used. */
wh_status wh_outline_int(wh_outline *outline, const wh_config *config, const char *key, int low,
                         int high, int *value);

/* Adds to `assumed`, taking value over, and to `notes`. What is there already is not repeated. */
wh_status wh_outline_assume(wh_outline *outline, const char *key, json_t *value);
wh_status wh_outline_note(wh_outline *outline, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Describes the cache of the outline's cached layers, in their order, for wh_cache_create and
 * wh_cache_measure. The caller sets its room and max_rewind, and frees it, even after a failure. */
wh_status wh_outline_describe_cache(const wh_outline *outline, wh_type type, wh_type value_type,
                                    wh_cache_desc *desc);
void wh_outline_free_cache_desc(wh_cache_desc *desc);

#endif
