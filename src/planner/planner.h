/* What a model's cache takes, what fits in memory, and the least time for a decode step. */
#ifndef WH_PLANNER_PLANNER_H
#define WH_PLANNER_PLANNER_H

#include "config/model_config.h"
#include "formats/formats.h"

/* The kinds of attention, by how heads share their keys and values. */
typedef enum wh_variant { WH_MHA, WH_GQA, WH_MQA, WH_MLA, WH_VARIANTS } wh_variant;

const char *wh_variant_name(wh_variant kind);
wh_variant wh_variant_of(const wh_layer_config *layer);

/* What a model without such numbers of its own is given: Llama 3's KV heads, DeepSeek's latent. */
enum { WH_USUAL_KV_HEADS = 8, WH_USUAL_KV_RANK = 512, WH_USUAL_ROPE_DIM = 64 };

/* The model's layers with attention of this kind, and unchanged if it is theirs already. *variant
 * has only layers, and none if the heads cannot be grouped so. The caller frees it. */
wh_status wh_config_as_variant(const wh_model_config *config, wh_variant kind,
                               wh_model_config *variant);

/* `batch` sequences that each grow to `tokens`, by at most step_tokens at a time. */
typedef struct wh_workload {
    int tokens, batch, step_tokens;
    wh_type type, value_type;
    bool sketched; /* for sparse decoding */
} wh_workload;

/* Only allocated_bytes includes page rounding, and the padding of float heads to whole vectors. */
typedef struct wh_footprint {
    int64_t token_bytes;      /* one token in every layer */
    int64_t total_bytes;      /* the tokens that the last queries see */
    int64_t unwindowed_bytes; /* every token, as in a cache that gives none back */
    int64_t allocated_bytes;  /* the most that the pages come to */
} wh_footprint;

/* Refuses a size past 2^63. */
wh_status wh_footprint_of(const wh_model_config *config, const wh_workload *workload,
                          wh_footprint *footprint);

#define WH_UNLIMITED (-1)

typedef struct wh_capacity {
    /* In each sequence of the batch. WH_UNLIMITED if every layer has a window, and those fit. */
    int64_t tokens;
    int64_t sequences; /* of the workload's tokens */
} wh_capacity;

/* The most that keeps total_bytes within `memory`. */
wh_status wh_capacity_of(const wh_model_config *config, const wh_workload *workload, int64_t memory,
                         wh_capacity *fit);

typedef struct wh_work {
    double bytes;      /* read from memory */
    double operations; /* multiplications plus additions */
} wh_work;

/* The two parts of a decode step. One runs after the other. */
enum { WH_STEP_WEIGHTS, WH_STEP_ATTENTION, WH_STEP_PARTS };

typedef struct wh_step_part {
    wh_work work;
    wh_work rates;   /* a second's work; 0 where it is not known */
    double seconds;  /* the least that the work takes; 0 without a bandwidth */
    bool bytes_bind; /* reading takes at least as long as the arithmetic */
} wh_step_part;

/* The model under one kind of attention, with each type of cache. */
typedef struct wh_alternative {
    wh_model_config config; /* without layers if the heads allow no such kind */
    wh_footprint footprints[WH_TYPES];
    wh_capacity fits[WH_TYPES];
} wh_alternative;

/* Neighbouring or not, the layers that are alike in everything. */
typedef struct wh_alike_layers {
    const wh_layer_config *layer;
    int count;
} wh_alike_layers;

typedef struct wh_estimate {
    /* The caller fills in these, with 0 for what it does not know. */
    wh_model_config config;
    wh_workload workload;
    int64_t memory;
    wh_type weight_type;
    int64_t weight_bytes;              /* 0: counted from the parameters */
    wh_step_part parts[WH_STEP_PARTS]; /* only their rates */

    wh_alike_layers *groups; /* [group_count] */
    int group_count;
    wh_footprint footprint;
    wh_alternative alternatives[WH_VARIANTS];
    wh_capacity fit, fit_after_weights;
    double step_seconds; /* 0 without a bandwidth */
} wh_estimate;

/* Works out the rest. The caller frees the estimate, config and all, even after a failure. */
wh_status wh_estimate_complete(wh_estimate *e);
void wh_estimate_free(wh_estimate *e);

#endif
