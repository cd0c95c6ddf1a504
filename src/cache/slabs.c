/* Hands out runs of consecutive pages, in constant time. */
#include "cache/slabs.h"

#include "base/sizes.h"

void wh_slabs_init(wh_slabs *slabs, int32_t pages, wh_slab *records) {
    *slabs = (wh_slabs){.total_pages = pages, .slabs = records};
    while (slabs->shift < WH_MAX_SLAB_SHIFT && 2 << slabs->shift <= pages) slabs->shift++;
    for (int run = 0; run <= WH_MAX_RUN; run++) wh_link_init(&slabs->by_run[run]);
}

static wh_slab *slab_of(const wh_slabs *slabs, int32_t page) {
    return &slabs->slabs[page >> slabs->shift];
}

static unsigned bit_of(const wh_slabs *slabs, int32_t page) {
    return 1U << (page & ((1 << slabs->shift) - 1));
}

/* The length of the longest run of set bits. *starts gets the lowest bit of each such run. */
static int longest_run(unsigned mask, unsigned *starts) {
    int length = 0;
    for (*starts = 0; mask; mask &= mask >> 1, length++) *starts = mask;
    return length;
}

static void set_masks(wh_slabs *slabs, wh_slab *slab, unsigned free_mask, unsigned kept_mask) {
    if (slab->free) wh_link_remove(&slab->link);
    slabs->free_pages += __builtin_popcount(free_mask) - __builtin_popcount(slab->free);
    slabs->kept_pages += __builtin_popcount(kept_mask) - __builtin_popcount(slab->kept);
    slab->free = free_mask;
    slab->kept = kept_mask;
    unsigned starts;
    if (free_mask)
        wh_link_append(&slabs->by_run[longest_run(free_mask & ~kept_mask, &starts)], &slab->link);
}

/* A slab is opened only while at least half of the opened pages are in use, and while few of the
 * free ones are outside the runs that sequences have had kept. */
static bool may_open(const wh_slabs *slabs) {
    int32_t used = slabs->opened_pages - slabs->free_pages;
    return slabs->opened_pages < slabs->total_pages && slabs->free_pages <= used &&
           slabs->free_pages - slabs->kept_pages < used / 8 + WH_MAX_RUN;
}

static wh_slab *open_slab(wh_slabs *slabs) {
    wh_slab *slab = slab_of(slabs, slabs->opened_pages);
    int pages = (int)wh_min(1 << slabs->shift, slabs->total_pages - slabs->opened_pages);
    slabs->opened_pages += pages;
    *slab = (wh_slab){0};
    set_masks(slabs, slab, (1U << pages) - 1, 0);
    return slab;
}

/* The tightest fit, or else a new slab, or else the longest run there is. */
static wh_slab *slab_for_run(wh_slabs *slabs, int run) {
    wh_slab *slab = NULL;
    for (int length = run; !slab && length <= WH_MAX_RUN; length++)
        slab = wh_link_first(&slabs->by_run[length]);
    if (!slab && may_open(slabs)) slab = open_slab(slabs);
    for (int length = run - 1; !slab; length--) slab = wh_link_first(&slabs->by_run[length]);
    return slab;
}

/* If all the slab's free pages are kept for runs, the last of them is taken. */
static unsigned start_of_run(const wh_slab *slab) {
    unsigned starts;
    if (longest_run(slab->free & ~slab->kept, &starts)) return starts & -starts;
    return 1U << (31 - __builtin_clz(slab->kept));
}

int32_t wh_slabs_take(wh_slabs *slabs, int32_t after, int run) {
    run = (int)wh_min(run, 1 << slabs->shift);
    wh_slab *slab = after == WH_NO_PAGE ? NULL : slab_of(slabs, after);
    unsigned bit = slab ? (bit_of(slabs, after) << 1) & slab->free : 0;
    if (!bit) {
        slab = slab_for_run(slabs, run);
        bit = start_of_run(slab);
    }
    unsigned kept = slab->kept & ~bit;
    if (!(slab->kept & bit))
        for (int i = 1; i < run && (slab->free & bit << i); i++) kept |= bit << i;
    set_masks(slabs, slab, slab->free & ~bit, kept);
    return (int32_t)((slab - slabs->slabs) << slabs->shift) + __builtin_ctz(bit);
}

void wh_slabs_end_run(wh_slabs *slabs, int32_t page) {
    wh_slab *slab = slab_of(slabs, page);
    unsigned kept = slab->kept;
    for (unsigned bit = bit_of(slabs, page) << 1; kept & bit; bit <<= 1) kept &= ~bit;
    if (kept != slab->kept) set_masks(slabs, slab, slab->free, kept);
}

void wh_slabs_give_back(wh_slabs *slabs, int32_t page) {
    wh_slab *slab = slab_of(slabs, page);
    set_masks(slabs, slab, slab->free | bit_of(slabs, page), slab->kept);
}
