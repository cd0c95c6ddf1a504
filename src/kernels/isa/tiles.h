/* Reading a job's tiles as panels, whatever form they are stored in, and prefetching those to come.
 */
#ifndef WH_KERNELS_TILES_H
#define WH_KERNELS_TILES_H

#include "kernels/isa/isa.h"

/* A job's keys, or its values. */
typedef struct side {
    const wh_tiles *tiles;
    const wh_panel *panel;
    int width;
} side;

VEC_INLINE side side_of(const wh_job *job, bool values) {
    const wh_head *head = job->head;
    return values ? (side){&job->values, &head->values, head->value_dim}
                  : (side){&job->keys, &head->keys, head->head_dim};
}

VEC_INLINE bool misses(const wh_row *row, int begin, int end) {
    return row->end <= begin || row->begin >= end;
}

/* The tile at `start`, for rows first to end_row - 1. It keeps one even if none sees it. */
VEC_INLINE wh_tile tile_for(const wh_job *job, int start, int first, int end_row) {
    int end = (int)wh_min(start + WH_TILE, job->end), last = end_row - 1;
    while (first < last && misses(&job->rows[first], start, end)) first++;
    while (first < last && misses(&job->rows[last], start, end)) last--;
    return (wh_tile){start, end - start, first, last + 1 - first};
}

VEC_INLINE wh_segment segment_at(const wh_job *job, int key) {
    int start = key & -WH_SEGMENT;
    return (wh_segment){start, (int)wh_max(start, job->begin & -WH_TILE),
                        (int)wh_min(start + WH_SEGMENT, job->end)};
}

/* The prefetcher's place in the order of reading: a segment's keys, its values, the next one's
 * keys. */
typedef struct lookahead {
    bool values;
    int start;
    bool second_half;
} lookahead;

/* The next tile that has not been prefetched. If it is not in one piece, it goes to `rows` instead.
 */
VEC_INLINE wh_span next_tile(const wh_job *job, lookahead *next, wh_scattered *rows) {
    rows->count = 0;
    if (next->start >= job->end) return (wh_span){0};
    side s = side_of(job, next->values);
    wh_span span = {.continues = next->start + WH_TILE < job->end};
    if (s.tiles->packed) {
        const int32_t *page = s.tiles->pages + next->start / WH_TILE;
        span.start = wh_page_address(s.tiles, *page);
        span.bytes = s.panel->bytes;
        span.continues = span.continues && s.tiles->slab_shift && page[1] == page[0] + 1;
    } else {
        int first = (int)wh_max(next->start, job->begin),
            row_bytes = s.width * wh_type_bytes(s.panel->type);
        int count = (int)wh_min(next->start + WH_TILE, job->end) - first;
        if (s.tiles->token_stride == row_bytes && s.tiles->page_tokens % WH_TILE == 0)
            span = (wh_span){wh_row_address(s.tiles, first), (int64_t)count * row_bytes,
                             span.continues};
        else *rows = (wh_scattered){s.tiles, first, count, row_bytes};
    }
    wh_segment segment = segment_at(job, next->start);
    next->start += WH_TILE;
    if (next->start >= segment.end && !job->head->latent) {
        next->start = next->values ? segment.end : segment.begin;
        next->values = !next->values;
    }
    return span;
}

/* What to prefetch during the product with the tile at `start`. */
VEC_INLINE wh_span look_ahead(const wh_job *job, lookahead *next, int start, wh_scattered *rows) {
    if (!job->head->latent || next->start <= start + WH_TILE) {
        next->second_half = false;
        return next_tile(job, next, rows);
    }
    /* A latent tile is read from memory once for two products, so half a tile keeps pace. */
    lookahead after = *next;
    wh_span span = next_tile(job, &after, rows);
    span.bytes /= 2;
    if (next->second_half) span.start += span.bytes, *next = after;
    next->second_half = !next->second_half && span.bytes;
    return span;
}

VEC_INLINE lookahead start_lookahead(const wh_job *job) {
    enum { LEAD_BYTES = 8192 };
    lookahead next = {.start = job->begin & -WH_TILE};
    for (int64_t lead = 0; lead < LEAD_BYTES && next.start < job->end;
         lead += job->head->keys.bytes)
        next_tile(job, &next, &(wh_scattered){0});
    return next;
}

/* The scales of a coded tile's values. */
VEC_INLINE const char *value_scales(const wh_job *job, int start) {
    side s = side_of(job, !job->head->latent);
    return wh_tile_address(s.tiles, start) + s.panel->scales_offset;
}

/* What to prefetch while reading row r's query. */
VEC_INLINE void prefetch_query(const wh_job *job, int r) {
    enum { AHEAD = 12 };
    if (r + AHEAD >= job->row_count) return;
    int bytes = job->head->head_dim * wh_type_bytes(job->head->query_type);
    for (int at = 0; at < bytes; at += WH_LINE) __builtin_prefetch(job->rows[r + AHEAD].query + at);
}

VEC_INLINE const char *read_tile(const wh_job *job, bool values, wh_tile tile,
                                 const wh_product *product) {
    const wh_tiles *tiles = side_of(job, values).tiles;
    if (tiles->packed) return wh_tile_address(tiles, tile.start);
    return KERNEL(make_panel)(job, values, &tile, product);
}

#endif
