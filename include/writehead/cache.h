/* Keys and values in pages: a cache that manages them, and a plain view for engines that do not
 * want one.
 *
 * Threads: calls that change a cache or its sequences must not overlap with any other call on that
 * cache. Any number of attention calls may read it at once. */
#ifndef WRITEHEAD_CACHE_H
#define WRITEHEAD_CACHE_H

#include "writehead/base.h"

#define WH_PAGE_TOKENS 64

/* What one layer stores for each token. */
typedef struct wh_kv_shape {
    int kv_heads;
    int head_dim;
    int value_dim; /* 0: head_dim */
    wh_type type;
    wh_type value_type; /* 0: type */
    /* MLA: a token's value is the first value_dim elements of its key, and is not stored again. */
    bool latent;
} wh_kv_shape;

/* The bytes of one layer's page. It is a multiple of 64. */
WH_API wh_status wh_page_bytes(const wh_kv_shape *shape, size_t *bytes);

/* New tokens for a batch of sequences. They are converted to the stored type. */
typedef struct wh_new_tokens {
    int batch;                   /* 0: 1 */
    int tokens;                  /* for each sequence, unless token_counts is given */
    const int32_t *token_counts; /* [batch] */
    wh_tensor k;                 /* [batch][tokens][kv_heads][head_dim] */
    wh_tensor v; /* [batch][tokens][kv_heads][value_dim]; not read for a latent shape */
    int threads;
} wh_new_tokens;

/* ---- The cache ---- */

typedef struct wh_cache wh_cache;
typedef struct wh_sequence wh_sequence;

typedef struct wh_cache_desc {
    int layers; /* 0: 1 */
    wh_kv_shape shape;
    /* Room for all sequences together, rounded up to whole pages. Each sequence takes whole pages.
     * The pool is address space at first: a page takes memory once it is written. */
    int64_t max_tokens;
} wh_cache_desc;

typedef struct wh_cache_usage {
    int64_t total_pages, used_pages;
    size_t page_bytes; /* of all layers together */
} wh_cache_usage;

WH_API wh_status wh_cache_create(const wh_cache_desc *desc, wh_cache **cache);

/* Also releases the cache's remaining sequences. */
WH_API void wh_cache_destroy(wh_cache *cache);

WH_API wh_cache_usage wh_cache_get_usage(const wh_cache *cache);

/* A new, empty sequence. */
WH_API wh_status wh_sequence_create(wh_cache *cache, wh_sequence **sequence);

/* Gives the sequence's pages back and frees it. */
WH_API void wh_sequence_release(wh_sequence *sequence);

/* The tokens that every layer holds. In the middle of a step the early layers hold more. */
WH_API int wh_sequence_length(const wh_sequence *sequence);

/* Adds tokens to one layer of sequences[batch], which are distinct and of one cache.
 * WH_FULL if the pool cannot hold them all. A page spans all layers, so in a step only the first
 * layer's call can fail for lack of room. */
WH_API wh_status wh_cache_append(wh_sequence *const *sequences, int layer,
                                 const wh_new_tokens *tokens);

/* Keeps the first length tokens in every layer, and gives back the pages past them. */
WH_API wh_status wh_sequence_truncate(wh_sequence *sequence, int length);

/* ---- The caller's own pages ---- */

typedef struct wh_page_table {
    const int32_t *pages; /* [count]: token t is in page pages[t / WH_PAGE_TOKENS] */
    int count;
} wh_page_table;

/* One layer's pages. They need no initialising, and only wh_pages_write should fill them. */
typedef struct wh_pages {
    void *data; /* fastest when aligned to 64 bytes */
    wh_kv_shape shape;
    size_t page_stride; /* in bytes; 0: wh_page_bytes */
    int page_count;
    const wh_page_table *tables; /* [batch] */
} wh_pages;

/* Stores sequence b's tokens from position positions[b] on. */
WH_API wh_status wh_pages_write(const wh_pages *pages, const int32_t *positions,
                                const wh_new_tokens *tokens);

#endif
