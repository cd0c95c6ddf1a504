/* What an outline's cache takes, what fits in a given memory, and the same under other kinds. */
#ifndef WH_PLANNER_FOOTPRINT_H
#define WH_PLANNER_FOOTPRINT_H

#include "model/outline.h"

typedef enum wh_kind { WH_MHA, WH_GQA, WH_MQA, WH_MLA, WH_KINDS } wh_kind;

const char *wh_kind_name(wh_kind kind);
wh_kind wh_kind_of(const wh_layer_outline *layer);

/* What a model without such numbers of its own is given: Llama 3's KV heads, DeepSeek's latent. */
enum { WH_USUAL_KV_HEADS = 8, WH_USUAL_KV_RANK = 512, WH_USUAL_ROPE_DIM = 64 };

/* The model's layers with attention of this kind, and unchanged if it is theirs already. *variant
 * has only layers, and none if the heads cannot be grouped so. The caller frees it. */
wh_status wh_outline_as_kind(const wh_outline *outline, wh_kind kind, wh_outline *variant);

/* `batch` sequences that each grow to `tokens`, by at most step_tokens at a time. */
typedef struct wh_workload {
    int tokens, batch, step_tokens;
    wh_type type, value_type;
} wh_workload;

/* Only allocated_bytes includes page rounding, and the padding of float heads to whole vectors. */
typedef struct wh_footprint {
    int64_t token_bytes;      /* one token in every layer */
    int64_t total_bytes;      /* the tokens that the last queries see */
    int64_t unwindowed_bytes; /* every token, as in a cache that gives none back */
    int64_t allocated_bytes;  /* the most that the pages come to */
} wh_footprint;

/* Refuses a size past 2^63. */
wh_status wh_footprint_of(const wh_outline *outline, const wh_workload *workload,
                          wh_footprint *footprint);

#define WH_UNLIMITED (-1)

typedef struct wh_fit {
    /* In each sequence of the batch. WH_UNLIMITED if every layer has a window, and those fit. */
    int64_t tokens;
    int64_t sequences; /* of the workload's tokens */
} wh_fit;

/* The most that keeps total_bytes within `memory`. */
wh_status wh_fit_of(const wh_outline *outline, const wh_workload *workload, int64_t memory,
                    wh_fit *fit);

#endif
