/* Finds where a text's last tokens stood before, since what followed them there may follow again.
 * It takes amortised constant time, and at most 48 bytes, for each token. */
#ifndef WH_ENGINE_NGRAMS_H
#define WH_ENGINE_NGRAMS_H

#include "writehead/base.h"

enum { WH_NGRAM_ORDERS = 3 };   /* n-grams of 1, 2 and 4 tokens */
enum { WH_LONGEST_MATCH = 64 }; /* a longer one counts as this long */
enum { WH_NGRAM_PROBES = 64 };  /* the most slots that a search reads; it may replace the last */

/* A hash table of the distinct n-grams of one order. */
typedef struct wh_ngram_table {
    int32_t *ends; /* [slot_count]: the position after an n-gram's latest occurrence, or 0 */
    int64_t count, slot_count;
} wh_ngram_table;

/* A zeroed struct has seen no tokens. */
typedef struct wh_ngrams {
    wh_ngram_table tables[WH_NGRAM_ORDERS];
    int seen;
    /* The last match_length tokens seen also stand just before position match_end. 0: no match. */
    int match_end, match_length;
} wh_ngrams;

/* Takes in tokens[ngrams->seen], and updates the match. The earlier tokens must be those that it
 * has seen. After a failure it can only be freed. */
wh_status wh_ngrams_add(wh_ngrams *ngrams, const int32_t *tokens);

/* Writes the `count` tokens that followed the match, which must exist. If they reach the text's
 * end, they repeat. */
void wh_ngrams_continue(const wh_ngrams *ngrams, const int32_t *tokens, int count, int32_t *draft);

void wh_ngrams_free(wh_ngrams *ngrams);

#endif
