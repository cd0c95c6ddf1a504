/* A call's keys and values, whichever of the four forms the caller gave them in. */
#ifndef WH_ATTENTION_SOURCE_H
#define WH_ATTENTION_SOURCE_H

#include "cache/pages.h"
#include "writehead/attention.h"

typedef struct wh_kv_source {
    const wh_kv *kv;
    int threads; /* for checking a long table */
    wh_panel keys, values;
    bool latent;

    wh_paged paged; /* of sequences or pages */
    wh_view k, v;   /* of tensors or row pages */

    int page_tokens;             /* 0 for tensors */
    int page_count;              /* of the caller's pages */
    const wh_page_table *tables; /* likewise */
} wh_kv_source;

/* Checks that pages hold what a resolved description expects. */
wh_status wh_check_kv_shape(const wh_attention_desc *desc, const wh_kv_shape *shape);

static inline bool wh_kv_has_pages(const wh_kv *kv) {
    return kv->sequences || kv->pages || kv->row_pages;
}

/* Checks kv's form and shape against a resolved description. */
wh_status wh_source_of(const wh_kv *kv, const wh_attention_desc *desc, int64_t total_keys,
                       wh_kv_source *source);

/* How many KV heads are best read together. Where a token's heads lie side by side, memory gives
 * one head's short rows at half its speed. */
int wh_source_neighbours(const wh_kv_source *source);

/* Checks that a sequence has `keys` keys, of which begin to end - 1 can be read. */
wh_status wh_source_check(const wh_kv_source *source, int sequence, int keys, int begin, int end);

/* A paged sequence's table, and how many tokens from the first on it holds now. */
const int32_t *wh_source_table(const wh_kv_source *source, int sequence, int64_t *tokens);

WH_PRIVATE_API void wh_source_tiles(const wh_kv_source *source, int sequence, int64_t earlier_keys,
                                    int kv_head, wh_tiles *keys, wh_tiles *values);

#endif
