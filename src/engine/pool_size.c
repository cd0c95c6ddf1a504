/* Divides a budget between the layers that keep every token and those that keep a window. */
#include "engine/pool_size.h"

#include "base/memory.h"
#include "base/sizes.h"

/* Lowers the context to the most whole pages that the budget holds, and measures that. */
static wh_status fit_context(const wh_cache_desc *cache, size_t budget, wh_engine_info *info,
                             wh_cache_size *one) {
    int fits = 0, too_many = (int)wh_ceil_div(info->context, WH_PAGE_TOKENS) + 1;
    while (too_many - fits > 1) {
        int pages = (fits + too_many) / 2;
        WH_TRY(wh_cache_measure(cache, pages * WH_PAGE_TOKENS, info->prefill_chunk, one));
        if (one->peak_bytes <= budget) fits = pages;
        else too_many = pages;
    }
    if (fits == 0)
        return WH_FAIL(WH_FULL, "the cache may take %zu bytes, but a page of %d tokens needs %zu",
                       budget, WH_PAGE_TOKENS, one->peak_bytes);
    info->context = (int)wh_min(info->context, fits * WH_PAGE_TOKENS);
    return wh_cache_measure(cache, info->context, info->prefill_chunk, one);
}

static size_t default_budget(const wh_engine_desc *desc, const wh_engine_info *info,
                             const wh_cache_size *one) {
    size_t wanted = wh_size_mul(one->peak_bytes, info->max_running);
    size_t allowed = wh_available_memory() / 2;
    if (desc->context && allowed < one->peak_bytes) allowed = one->peak_bytes;
    return wanted < allowed ? wanted : allowed;
}

/* Beyond one sequence's needs, short sequences gain most if both kinds of layer get the same number
 * of pages. But windows stop at twice what can run, the second half being for the prefix index. */
static void spend(size_t spare, const wh_cache_size *one, int max_running, wh_cache_desc *cache) {
    size_t window_page = one->window_token_bytes * WH_PAGE_TOKENS;
    size_t full_page = one->token_bytes * WH_PAGE_TOKENS - window_page;
    int64_t window_pages = (int64_t)(spare / (window_page + full_page));
    if (full_page)
        window_pages =
            wh_min(window_pages, (2L * max_running - 1) * one->max_window_tokens / WH_PAGE_TOKENS);
    int64_t full_pages =
        full_page ? (int64_t)((spare - window_pages * window_page) / full_page) : 0;
    cache->max_tokens = one->max_tokens + full_pages * WH_PAGE_TOKENS;
    cache->max_window_tokens = one->max_window_tokens + window_pages * WH_PAGE_TOKENS;
}

wh_status wh_size_pool(const wh_engine_desc *desc, wh_engine_info *info, wh_cache_desc *cache) {
    wh_cache_size one; /* of one sequence that fills the context */
    WH_TRY(wh_cache_measure(cache, info->context, info->prefill_chunk, &one));
    size_t budget = desc->kv_bytes ? desc->kv_bytes : default_budget(desc, info, &one);
    WH_TRY(fit_context(cache, budget, info, &one));
    spend(budget - one.peak_bytes, &one, info->max_running, cache);
    return WH_OK;
}
