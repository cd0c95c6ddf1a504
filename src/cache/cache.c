/* The pool of pages, and the sequences that hold them. */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "cache/sequence.h"

enum { MAX_LAYERS = 4096, MAX_SLAB_SHIFT = 3 };

struct wh_cache {
    int layers;
    wh_page_layout layout;
    char *pool; /* [slabs][layers], each a slab as wh_paged describes it */
    size_t pool_bytes, page_bytes;
    int slab_shift;
    int32_t total_pages;
    int32_t touched_pages; /* those from here on have never been used, and take no memory */
    int32_t *returned;     /* [returned_count]: used before, and free again */
    int32_t returned_count;
    wh_sequence *sequences; /* a list */
    wh_buffer positions;    /* an append's [batch] */
    uint64_t appends;
};

struct wh_sequence {
    wh_cache *cache;
    wh_sequence *next, **link; /* *link points at this sequence */
    int32_t *pages;
    int page_count, page_room;
    uint64_t last_append; /* finds a sequence that stands twice in a batch */
    int32_t lengths[];    /* [layers] */
};

wh_status wh_cache_create(const wh_cache_desc *desc, wh_cache **cache) {
    WH_REQUIRE(desc);
    WH_REQUIRE(cache);
    wh_cache made = {.layers = desc->layers ? desc->layers : 1};
    WH_TRY(wh_check_range("layers", made.layers, 1, MAX_LAYERS));
    WH_TRY(wh_page_layout_of(&desc->shape, &made.layout));
    WH_TRY(wh_check_range("max_tokens", desc->max_tokens, 1, (int64_t)INT32_MAX * WH_PAGE_TOKENS));
    made.total_pages = (int32_t)wh_ceil_div(desc->max_tokens, WH_PAGE_TOKENS);
    made.page_bytes = made.layers * made.layout.bytes;
    while (made.slab_shift < MAX_SLAB_SHIFT && 2 << made.slab_shift <= made.total_pages)
        made.slab_shift++;
    made.pool_bytes =
        wh_size_mul(wh_round_up(made.total_pages, 1 << made.slab_shift), made.page_bytes);

    wh_cache *c = wh_calloc(1, sizeof *c, "a cache");
    if (!c) return WH_NO_MEMORY;
    *c = made;
    c->pool = wh_map(c->pool_bytes, "the cache's pages");
    if (c->pool) c->returned = wh_calloc(c->total_pages, sizeof *c->returned, "a list of pages");
    if (!c->returned) {
        wh_cache_destroy(c);
        return WH_NO_MEMORY;
    }
    *cache = c;
    return WH_OK;
}

void wh_cache_destroy(wh_cache *cache) {
    if (!cache) return;
    for (wh_sequence *sequence = cache->sequences, *next; sequence; sequence = next) {
        next = sequence->next;
        wh_sequence_release(sequence);
    }
    wh_unmap(cache->pool, cache->pool_bytes);
    wh_buffer_free(&cache->positions);
    free(cache->returned);
    free(cache);
}

wh_cache_usage wh_cache_get_usage(const wh_cache *cache) {
    return (wh_cache_usage){.total_pages = cache->total_pages,
                            .used_pages = cache->touched_pages - cache->returned_count,
                            .page_bytes = cache->page_bytes};
}

wh_status wh_sequence_create(wh_cache *cache, wh_sequence **sequence) {
    WH_REQUIRE(cache);
    WH_REQUIRE(sequence);
    wh_sequence *s = wh_calloc(1, sizeof *s + cache->layers * sizeof *s->lengths, "a sequence");
    if (!s) return WH_NO_MEMORY;
    s->cache = cache;
    s->link = &cache->sequences;
    s->next = cache->sequences;
    if (s->next) s->next->link = &s->next;
    *sequence = cache->sequences = s;
    return WH_OK;
}

void wh_sequence_release(wh_sequence *sequence) {
    if (!sequence) return;
    wh_sequence_truncate(sequence, 0);
    *sequence->link = sequence->next;
    if (sequence->next) sequence->next->link = sequence->link;
    free(sequence->pages);
    free(sequence);
}

int wh_sequence_length(const wh_sequence *sequence) {
    int64_t length = WH_MAX_TOKENS;
    for (int layer = 0; layer < sequence->cache->layers; layer++)
        length = wh_min(length, sequence->lengths[layer]);
    return (int)length;
}

int wh_sequence_layer_length(const wh_sequence *sequence, int layer) {
    return sequence->lengths[layer];
}

int wh_sequence_layer_start(const wh_sequence *sequence, int layer) {
    (void)sequence, (void)layer;
    return 0;
}

wh_status wh_sequence_truncate(wh_sequence *sequence, int length) {
    WH_REQUIRE(sequence);
    WH_TRY(wh_check_range("the truncated length", length, 0, wh_sequence_length(sequence)));
    wh_cache *cache = sequence->cache;
    for (int layer = 0; layer < cache->layers; layer++) sequence->lengths[layer] = length;
    while (sequence->page_count > wh_ceil_div(length, WH_PAGE_TOKENS))
        cache->returned[cache->returned_count++] = sequence->pages[--sequence->page_count];
    return WH_OK;
}

static const int32_t *sequence_table(const wh_paged *paged, int sequence) {
    return ((wh_sequence *const *)paged->owner)[sequence]->pages;
}

wh_status wh_paged_of_sequences(wh_sequence *const *sequences, int batch, int layer,
                                wh_paged *paged) {
    WH_REQUIRE(sequences);
    for (int b = 0; b < batch; b++) {
        if (!sequences[b]) return WH_FAIL(WH_INVALID, "sequence %d is NULL", b);
        if (sequences[b]->cache != sequences[0]->cache)
            return WH_FAIL(WH_INVALID, "sequences 0 and %d belong to different caches", b);
    }
    const wh_cache *cache = sequences[0]->cache;
    WH_TRY(wh_check_range("layer", layer, 0, cache->layers - 1));
    *paged = (wh_paged){.data = cache->pool + (layer * cache->layout.bytes << cache->slab_shift),
                        .slab_shift = cache->slab_shift,
                        .slab_stride = (int64_t)cache->page_bytes << cache->slab_shift,
                        .layout = cache->layout,
                        .owner = sequences,
                        .table = sequence_table};
    return WH_OK;
}

static wh_status grow_table(wh_sequence *sequence, int page_count) {
    if (page_count <= sequence->page_room) return WH_OK;
    int32_t *pages = wh_calloc(2 * (size_t)page_count, sizeof *pages, "a page table");
    if (!pages) return WH_NO_MEMORY;
    if (sequence->pages) memcpy(pages, sequence->pages, sequence->page_count * sizeof *pages);
    free(sequence->pages);
    sequence->pages = pages;
    sequence->page_room = 2 * page_count;
    return WH_OK;
}

/* Everything in an append that can fail. */
static wh_status make_room(wh_sequence *const *sequences, int layer, const wh_write *write) {
    wh_cache *cache = sequences[0]->cache;
    WH_TRY(wh_buffer_reserve(&cache->positions, write->batch * sizeof(int32_t), "a batch"));
    wh_cache_usage usage = wh_cache_get_usage(cache);
    int64_t needed = 0, free_pages = usage.total_pages - usage.used_pages;
    cache->appends++;
    for (int b = 0; b < write->batch; b++) {
        wh_sequence *sequence = sequences[b];
        if (sequence->last_append == cache->appends)
            return WH_FAIL(WH_INVALID, "sequence %d stands twice in the batch", b);
        sequence->last_append = cache->appends;
        int64_t length = (int64_t)sequence->lengths[layer] + wh_count(write->counts, b);
        WH_TRY(wh_check_range("a sequence's new length", length, 0, WH_MAX_TOKENS));
        int page_count = (int)wh_ceil_div(length, WH_PAGE_TOKENS);
        needed += wh_max(page_count - sequence->page_count, 0);
        if (needed <= free_pages) WH_TRY(grow_table(sequence, page_count));
    }
    if (needed <= free_pages) return WH_OK;
    return WH_FAIL(WH_FULL,
                   "the cache is full: %lld new tokens need %lld more pages of %d tokens, and %lld "
                   "of its %lld are free",
                   (long long)write->total, (long long)needed, WH_PAGE_TOKENS,
                   (long long)free_pages, (long long)usage.total_pages);
}

static int32_t take_page(wh_cache *cache) {
    return cache->returned_count ? cache->returned[--cache->returned_count]
                                 : cache->touched_pages++;
}

wh_status wh_cache_append(wh_sequence *const *sequences, int layer, const wh_new_tokens *tokens) {
    WH_REQUIRE(tokens);
    wh_paged paged;
    wh_write write;
    WH_TRY(wh_resolve_batch(tokens->batch, &write.batch));
    WH_TRY(wh_paged_of_sequences(sequences, write.batch, layer, &paged));
    WH_TRY(wh_write_of(tokens, &paged.layout.shape, &write));
    WH_TRY(make_room(sequences, layer, &write));

    wh_cache *cache = sequences[0]->cache;
    int32_t *positions = cache->positions.data;
    for (int b = 0; b < write.batch; b++) {
        wh_sequence *sequence = sequences[b];
        positions[b] = sequence->lengths[layer];
        sequence->lengths[layer] += wh_count(write.counts, b);
        while (sequence->page_count < wh_ceil_div(sequence->lengths[layer], WH_PAGE_TOKENS))
            sequence->pages[sequence->page_count++] = take_page(cache);
    }
    wh_write_pages(&write, &paged, positions);
    return WH_OK;
}
