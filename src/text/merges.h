/* The table of BPE merges: which two tokens join, into what, and how early. */
#ifndef WH_TEXT_MERGES_H
#define WH_TEXT_MERGES_H

#include "text/vocabulary.h"

typedef struct wh_merge {
    int32_t left, right, joined;
    uint32_t rank; /* from 1, the first to apply; 0 if the pair does not merge */
} wh_merge;

/* Open addressing: encoding spends most of its time here, and a probe reads one cache line. */
typedef struct wh_merges {
    wh_merge *slots; /* for free() */
    int bits;        /* there are 2^bits slots, at most half of them in use */
} wh_merges;

/* Fills a zeroed struct, whose slots are to be freed after a failure too. */
wh_status wh_merges_load(wh_merges *merges, json_t *model, const wh_vocabulary *vocabulary);

/* The pair's slot, or the empty one where it would go. */
static inline wh_merge *wh_merges_find(const wh_merges *merges, int32_t left, int32_t right) {
    uint64_t hash = ((uint64_t)left << 32 | (uint32_t)right) * 0x9E3779B97F4A7C15U;
    size_t last = ((size_t)1 << merges->bits) - 1;
    for (size_t i = hash >> (64 - merges->bits);; i = (i + 1) & last) {
        wh_merge *slot = &merges->slots[i];
        if (!slot->rank || (slot->left == left && slot->right == right)) return slot;
    }
}

#endif
