/* The table of BPE merges: which two tokens join, into what, and how early. */
#ifndef WH_TOKENIZER_MERGES_H
#define WH_TOKENIZER_MERGES_H

#include "tokenizer/vocabulary.h"

typedef struct wh_bpe_merge {
    int32_t left, right, joined;
    uint32_t rank; /* from 1, the first to apply; 0 if the pair does not merge */
} wh_bpe_merge;

/* Open addressing: encoding spends most of its time here, and a probe reads one cache line. */
typedef struct wh_merges {
    wh_bpe_merge *slots;
    int bits; /* there are 2^bits slots, at most half of them in use */
    /* 2^bits flags, set at the hash of the two characters that each merge joins. */
    uint8_t *seams;
} wh_merges;

/* Fills a zeroed struct, which is to be freed after a failure too. */
wh_status wh_merges_load(wh_merges *merges, const wh_source *source,
                         const wh_vocabulary *vocabulary);
void wh_merges_free(wh_merges *merges);

static inline size_t wh_merges_hash(const wh_merges *merges, int32_t left, int32_t right) {
    return ((uint64_t)left << 32 | (uint32_t)right) * 0x9E3779B97F4A7C15U >> (64 - merges->bits);
}

/* False only if no token can ever span these two neighbouring characters. */
static inline bool wh_merges_may_join(const wh_merges *merges, int32_t left, int32_t right) {
    size_t flag = wh_merges_hash(merges, left, right);
    return merges->seams[flag / 8] >> flag % 8 & 1;
}

/* The pair's slot, or the empty one where it would go. */
static inline wh_bpe_merge *wh_merges_find(const wh_merges *merges, int32_t left, int32_t right) {
    size_t last = ((size_t)1 << merges->bits) - 1;
    for (size_t i = wh_merges_hash(merges, left, right);; i = (i + 1) & last) {
        wh_bpe_merge *slot = &merges->slots[i];
        if (!slot->rank || (slot->left == left && slot->right == right)) return slot;
    }
}

#endif
