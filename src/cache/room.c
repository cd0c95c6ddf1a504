/* Bounds the pages that sequences will take. */
#include "cache/room.h"

#include "cache/cache.h"

static int64_t pages_held_alone(const wh_sequence *sequence, int group) {
    const wh_pool *pool = &sequence->cache->pools[group];
    const wh_table *table = &sequence->tables[group];
    int64_t count = 0;
    for (int i = table->first; i < wh_pages_for(sequence->reach); i++)
        count += pool->pages[table->pages[i]].holders == 1;
    return count;
}

static int64_t pages_to_take(const wh_sequence *sequence, int group, int length, int step_tokens) {
    if (length == 0) return -pages_held_alone(sequence, group);
    const wh_pool *pool = &sequence->cache->pools[group];
    const wh_layer_group *shape = &sequence->cache->geometry.groups[group];
    const wh_table *table = &sequence->tables[group];
    int end = wh_pages_for(sequence->reach);
    bool copies =
        sequence->reach % WH_PAGE_TOKENS && !wh_pool_is_private(pool, table->pages[end - 1]);
    int64_t pages = wh_pages_for(length) - end + copies;
    if (!shape->window) return pages;

    /* A window uses its pages again, unless another sequence still holds them. */
    int64_t peak = wh_peak_pages(shape, wh_min(step_tokens, length - sequence->reach));
    return wh_max(0, wh_min(pages, peak - pages_held_alone(sequence, group)));
}

bool wh_cache_has_room(wh_sequence *const *sequences, const int32_t *lengths, int count,
                       int step_tokens) {
    const wh_cache *cache = sequences[0]->cache;
    for (int group = 0; group < cache->geometry.group_count; group++) {
        int64_t pages = 0;
        for (int i = 0; i < count; i++)
            pages += pages_to_take(sequences[i], group, lengths[i], step_tokens);
        if (pages > wh_pool_available(&cache->pools[group])) return false;
    }
    return true;
}
