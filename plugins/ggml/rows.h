/* Which of the cache's rows are read, as page tables whose pages hold one token. */
#ifndef WH_GGML_ROWS_H
#define WH_GGML_ROWS_H

#include <ggml.h>

#include "base/memory.h"
#include "writehead/attention.h"

/* Under a mask, a query pays for the whole of each tile in which it sees a key. In a list, each key
 * costs up to this many times as much, since no other query shares its reading. */
enum { WH_GGML_LISTED_KEY_COST = 4 };

/* Zero is its empty state. The pointers lead into `memory`. */
typedef struct wh_ggml_lists {
    wh_buffer memory;
    wh_page_table *tables; /* [lists] */
    int32_t *counts;       /* [lists]: the keys of each */
    int32_t *rows;         /* [lists][width] */
    ggml_fp16_t *mask;     /* [lists][width] */
    int64_t width;
} wh_ggml_lists;

/* What a node says of its keys. */
typedef struct wh_ggml_keys {
    int batch, queries, keys;
    const struct ggml_tensor *mask; /* [batch or 1][heads or 1][queries][keys], or NULL */
    const struct ggml_tensor *rows; /* [batch][keys]; NULL: the keys are in order */
} wh_ggml_keys;

/* Counts each sequence's keys without the padding at their end, and lists them if there are rows.
 * It fills no mask. */
wh_status wh_ggml_list_sequences(wh_ggml_lists *lists, const wh_ggml_keys *k);

/* The rest need one sequence, and one mask for all heads. */

/* Whether lists would be faster than the mask, because the keys that it shows lie far apart.
 * Sequences that took turns in a unified cache do that, and so does sparse attention. */
bool wh_ggml_is_scattered(const wh_ggml_keys *k);

/* One list for each query, of the keys that it sees, with their entries of the mask. */
wh_status wh_ggml_list_queries(wh_ggml_lists *lists, const wh_ggml_keys *k);

#endif
