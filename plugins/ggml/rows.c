/* Builds the lists of rows.h, once a step. */
#include "rows.h"

#include <math.h>

#include "base/sizes.h"

enum { HIDDEN = 0xfc00 }; /* f16's -infinity */
enum { TILE_KEYS = WH_PAGE_TOKENS };

static wh_status reserve(wh_ggml_lists *lists, int64_t count, int64_t width) {
    size_t each = sizeof *lists->tables + sizeof *lists->counts +
                  width * (sizeof *lists->rows + sizeof *lists->mask);
    WH_TRY(wh_buffer_reserve(&lists->memory, count * each, "the lists of rows"));
    lists->tables = (wh_page_table *)lists->memory.data;
    lists->counts = (int32_t *)(lists->tables + count);
    lists->rows = lists->counts + count;
    lists->mask = (ggml_fp16_t *)(lists->rows + count * width);
    lists->width = width;
    return WH_OK;
}

static void end_list(wh_ggml_lists *lists, int64_t list, int count) {
    lists->tables[list] = (wh_page_table){lists->rows + list * lists->width, count};
    lists->counts[list] = count;
}

static const ggml_fp16_t *entries_of(const struct ggml_tensor *mask, int sequence, int query) {
    const char *start = (const char *)mask->data + sequence % mask->ne[3] * mask->nb[3];
    return (const ggml_fp16_t *)(start + query * mask->nb[1]);
}

static int count_visible(const ggml_fp16_t *entries, int count) {
    int visible = 0;
    for (int i = 0; i < count; i++) visible += entries[i] != HIDDEN;
    return visible;
}

/* llama.cpp pads the keys to a multiple of 256, which is most of a short context's work. */
static int count_unpadded(const wh_ggml_keys *k, int sequence) {
    if (!k->mask || k->mask->ne[2] > 1) return k->keys;
    int count = 1;
    for (int query = k->queries - 1; query >= 0; query--) {
        const ggml_fp16_t *entries = entries_of(k->mask, sequence, query);
        if (!count_visible(entries + count, k->keys - count)) continue;
        for (count = k->keys; entries[count - 1] == HIDDEN;) count--;
    }
    return count;
}

wh_status wh_ggml_list_sequences(wh_ggml_lists *lists, const wh_ggml_keys *k) {
    WH_TRY(reserve(lists, k->batch, k->rows ? k->keys : 0));
    for (int sequence = 0; sequence < k->batch; sequence++) {
        int count = count_unpadded(k, sequence);
        end_list(lists, sequence, count);
        if (!k->rows) continue;
        const int32_t *from = (const int32_t *)k->rows->data + (int64_t)sequence * k->keys;
        int32_t *to = lists->rows + sequence * lists->width;
        /* The mask hides a negative row, so any other may stand for it. */
        for (int key = 0; key < count; key++) to[key] = from[key] < 0 ? 0 : from[key];
    }
    return WH_OK;
}

bool wh_ggml_is_scattered(const wh_ggml_keys *k) {
    /* Even keys that lie together leave each query's two end tiles partial. */
    int64_t visible = 0, tiles = -2 * (int64_t)k->queries;
    for (int query = 0; query < k->queries; query++) {
        const ggml_fp16_t *entries = entries_of(k->mask, 0, query);
        for (int key = 0; key < k->keys; key += TILE_KEYS) {
            int in_tile = count_visible(entries + key, (int)wh_min(TILE_KEYS, k->keys - key));
            visible += in_tile;
            tiles += in_tile > 0;
        }
    }
    double cost = fmin(1 + k->queries / 2.0, WH_GGML_LISTED_KEY_COST); /* few share little */
    return visible * cost < tiles * TILE_KEYS;
}

wh_status wh_ggml_list_queries(wh_ggml_lists *lists, const wh_ggml_keys *k) {
    const int32_t *rows = k->rows ? k->rows->data : NULL;
    int64_t width = 0;
    for (int query = 0; query < k->queries; query++)
        width = wh_max(width, count_visible(entries_of(k->mask, 0, query), k->keys));
    WH_TRY(reserve(lists, k->queries, width));
    for (int query = 0; query < k->queries; query++) {
        const ggml_fp16_t *entries = entries_of(k->mask, 0, query);
        int32_t *listed = lists->rows + query * width;
        ggml_fp16_t *kept = lists->mask + query * width;
        int count = 0;
        for (int key = 0; key < k->keys; key++) {
            if (entries[key] == HIDDEN || (rows && rows[key] < 0)) continue;
            listed[count] = rows ? rows[key] : key;
            kept[count++] = entries[key];
        }
        end_list(lists, query, count);
        while (count < width) kept[count++] = HIDDEN;
    }
    return WH_OK;
}
