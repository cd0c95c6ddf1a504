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

/* The next tile that has not been prefetched. It has no bytes if it is not in one piece. */
VEC_INLINE wh_span next_tile(const wh_job *job, lookahead *next) {
    if (next->start >= job->end) return (wh_span){0};
    side s = side_of(job, next->values);
    wh_span span = {.continues = next->start + WH_TILE < job->end};
    if (s.tiles->packed) {
        const int32_t *page = s.tiles->pages + next->start / WH_TILE;
        span.start = wh_page_address(s.tiles, *page);
        span.bytes = s.panel->bytes;
        span.continues = span.continues && s.tiles->slab_shift && page[1] == page[0] + 1;
    } else if (!s.tiles->pages) {
        span.start = wh_row_address(s.tiles, next->start);
        if (s.tiles->token_stride == s.width * wh_type_bytes(s.panel->type))
            span.bytes = wh_min(WH_TILE, job->end - next->start) * s.tiles->token_stride;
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
VEC_INLINE wh_span look_ahead(const wh_job *job, lookahead *next, int start) {
    if (!job->head->latent || next->start <= start + WH_TILE) {
        next->second_half = false;
        return next_tile(job, next);
    }
    /* A latent tile is read from memory once for two products, so half a tile keeps pace. */
    lookahead after = *next;
    wh_span span = next_tile(job, &after);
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
        next_tile(job, &next);
    return next;
}

VEC_INLINE const char *read_tile(const wh_job *job, bool values, wh_tile tile, wh_span *prefetch) {
    const wh_tiles *tiles = side_of(job, values).tiles;
    if (tiles->packed) return wh_tile_address(tiles, tile.start);
    return KERNEL(make_panel)(job, values, &tile, prefetch);
}

#endif
