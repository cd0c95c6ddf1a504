/* Reads a job's tiles as panels, however they are stored, and prefetches those to come. */
#ifndef WH_KERNELS_TILES_H
#define WH_KERNELS_TILES_H

#include <math.h>

#include "kernels/isa/isa.h"

enum { FEW_ROWS = 12 }; /* so few that reading a tile takes longer than its products */

/* A job's keys, or its values. */
typedef struct kv_side {
    const wh_tiles *tiles;
    const wh_panel *panel, *stored;
    int width;
} kv_side;

VEC_INLINE kv_side side_of(const wh_attend_job *job, bool values) {
    const wh_head *head = job->head;
    return values ? (kv_side){&job->values, &head->values, &head->stored_values, head->value_dim}
                  : (kv_side){&job->keys, &head->keys, &head->stored_keys, head->head_dim};
}

/* Whether the row is known to see none of these keys, which lie in one tile. */
VEC_INLINE bool misses(const wh_row *row, int begin, int end) {
    return row->end <= begin || row->begin >= end ||
           (end <= row->gap.end && begin >= row->gap.begin) ||
           (row->mask_tiles && !(row->mask_tiles[begin / WH_SEGMENT].shown & tile_bit(begin)));
}

/* Of a segment's tiles, those that hold any of these of its keys. */
VEC_INLINE unsigned tiles_holding(int begin, int end) {
    return begin < end ? 2 * tile_bit(end - 1) - tile_bit(begin) : 0;
}

/* The tiles of the segment at `start` in which a row may see a key. */
VEC_INLINE unsigned shown_tiles(const wh_row *row, int start) {
    int begin = (int)wh_max(row->begin, start), end = (int)wh_min(row->end, start + WH_SEGMENT);
    unsigned tiles = tiles_holding(begin, (int)wh_min(end, row->gap.begin)) |
                     tiles_holding((int)wh_max(begin, row->gap.end), end);
    return row->mask_tiles && tiles ? row->mask_tiles[start / WH_SEGMENT].shown & tiles : tiles;
}

/* Hides the row's gap among scores begin to end - 1, which are whole vectors. scores[0] is for key
 * `start`. */
VEC_INLINE void hide_gap(const wh_row *row, float *scores, int start, int begin, int end) {
    int first = row->gap.begin - start, last = row->gap.end - start;
    for (int i = (int)wh_max(begin, first & -VEC_LANES); i < wh_min(end, last); i += VEC_LANES)
        vec_store(scores + i, vec_select(vec_lanes(first - i, last - i), vec_splat(-INFINITY),
                                         vec_load(scores + i)));
}

/* The tile at `start`, for rows first to end_row - 1. It keeps one even if none sees it. */
VEC_INLINE wh_tile tile_for(const wh_attend_job *job, int start, int first, int end_row) {
    int end = (int)wh_min(start + WH_TILE, job->end), last = end_row - 1;
    while (first < last && misses(&job->rows[first], start, end)) first++;
    while (first < last && misses(&job->rows[last], start, end)) last--;
    return (wh_tile){start, end - start, first, last + 1 - first};
}

VEC_INLINE wh_segment segment_at(const wh_attend_job *job, int key) {
    int start = key & -WH_SEGMENT;
    return (wh_segment){start, (int)wh_max(start, job->begin & -WH_TILE),
                        (int)wh_min(start + WH_SEGMENT, job->end)};
}

/* A gap's pages are only prefetched, and may be -1, which must not be shifted. */
VEC_INLINE const char *packed_tile(const wh_tiles *tiles, int kv_head, int start) {
    return wh_page_address(tiles, tiles->pages[(unsigned)start / WH_TILE] & INT32_MAX) +
           kv_head * tiles->head_stride;
}

/* The prefetcher's place in the order of reading: a segment's keys, its values, the next one's
 * keys, and within each a tile of every head in turn. */
typedef struct lookahead {
    bool values;
    int start, kv_head, heads;
    int beyond; /* the next job's tiles so far */
    bool second_half;
} lookahead;

VEC_INLINE bool is_widened(kv_side s) { return s.stored->type != s.panel->type; }

VEC_INLINE int row_bytes_of(kv_side s) { return (int)wh_row_bytes(s.stored->type, s.width); }

VEC_INLINE bool interleaves_heads(kv_side s) {
    return !s.tiles->packed && s.tiles->head_stride == row_bytes_of(s);
}

/* Where a token's heads lie side by side, each head prefetches every head of some of the tokens. */
VEC_INLINE wh_scattered next_rows(const wh_attend_job *job, const lookahead *next, kv_side s) {
    unsigned first = wh_max(next->start, job->begin), head = next->kv_head, heads = next->heads;
    unsigned count = wh_min(next->start + WH_TILE, job->end) - first;
    if (heads == 1 || !interleaves_heads(s))
        return (wh_scattered){s.tiles, head * s.tiles->head_stride, (int)first, (int)count,
                              row_bytes_of(s)};
    unsigned begin = count * head / heads, end = count * (head + 1) / heads;
    return (wh_scattered){s.tiles, 0, (int)(first + begin), (int)(end - begin),
                          (int)heads * row_bytes_of(s)};
}

/* The next tile that has not been prefetched. If it is not a panel, it goes to `rows` instead.
 * Here and below, `plain` promises packed pages of one KV head that is no latent. */
VEC_INLINE wh_byte_range next_tile(bool plain, const wh_attend_job *job, lookahead *next,
                                   wh_scattered *rows) {
    if (!plain) rows->count = 0;
    if (next->start >= job->end) {
        if (!plain || !job->next_keys) return (wh_byte_range){0};
        int64_t bytes = job->head->keys.bytes;
        return (wh_byte_range){job->next_keys + next->beyond++ * bytes, bytes};
    }
    kv_side s = side_of(job, next->values);
    wh_byte_range range = {.continues = next->start + WH_TILE < job->end};
    if (plain || s.tiles->packed) {
        const int32_t *page = s.tiles->pages + (unsigned)next->start / WH_TILE;
        range.start = packed_tile(s.tiles, plain ? 0 : next->kv_head, next->start);
        range.bytes = s.stored->bytes;
        range.continues = range.continues && s.tiles->slab_shift && page[1] == page[0] + 1;
    } else {
        *rows = next_rows(job, next, s);
    }
    if (!plain && ++next->kv_head < next->heads) return range;
    wh_segment segment = segment_at(job, next->start);
    next->kv_head = 0;
    next->start += WH_TILE;
    if (next->start >= segment.end && (plain || !job->head->latent)) {
        next->start = next->values ? segment.end : segment.begin;
        next->values = !next->values;
    }
    return range;
}

/* What to prefetch during the product with the tile at `start`. */
VEC_INLINE wh_byte_range look_ahead(bool plain, const wh_attend_job *job, lookahead *next,
                                    int start, wh_scattered *rows) {
    if (plain || !job->head->latent || next->start <= start + WH_TILE) {
        next->second_half = false;
        return next_tile(plain, job, next, rows);
    }
    /* A latent tile is read from memory once for two products, so half a tile keeps pace. */
    lookahead after = *next;
    wh_byte_range range = next_tile(false, job, &after, rows);
    range.bytes /= 2;
    if (next->second_half) range.start += range.bytes, *next = after;
    next->second_half = !next->second_half && range.bytes;
    return range;
}

VEC_INLINE lookahead lookahead_from(const wh_attend_job *job, int key) {
    enum { LEAD_BYTES = 8192 };
    lookahead next = {.start = key & -WH_TILE, .heads = job->row_count / job->head_rows};
    bool whole_tiles = interleaves_heads(side_of(job, false));
    for (int64_t lead = 0;
         (lead < LEAD_BYTES || (whole_tiles && next.kv_head)) && next.start < job->end;
         lead += job->head->stored_keys.bytes)
        next_tile(false, job, &next, &(wh_scattered){0});
    return next;
}

/* Goes through rows without a division for each. */
typedef struct row_walk {
    const wh_tiles *tiles;
    int page, slot;
} row_walk;

VEC_INLINE row_walk walk_from(const wh_tiles *tiles, int token) {
    if (!tiles->page_tokens) return (row_walk){tiles, 0, token};
    return (row_walk){tiles, token / tiles->page_tokens, token % tiles->page_tokens};
}

VEC_INLINE const char *next_row(row_walk *walk) {
    const wh_tiles *tiles = walk->tiles;
    const char *row = tiles->data + walk->slot * tiles->token_stride;
    if (tiles->page_tokens) row += tiles->pages[walk->page] * tiles->page_stride;
    if (++walk->slot == tiles->page_tokens) walk->page++, walk->slot = 0;
    return row;
}

/* Prefetches rows begin to end - 1 of those. */
VEC_INLINE void prefetch_rows(const wh_scattered *rows, int begin, int end) {
    if (begin >= end) return;
    for (row_walk walk = walk_from(rows->tiles, rows->first + begin); begin < end; begin++)
        prefetch_bytes(next_row(&walk) + rows->offset, rows->row_bytes);
}

/* The scales of a quantised tile's values. */
VEC_INLINE const char *value_scales(const wh_attend_job *job, int kv_head, int start) {
    kv_side s = side_of(job, !job->head->latent);
    return packed_tile(s.tiles, kv_head, start) + s.panel->scales_offset;
}

/* What to prefetch while reading row r's query. */
VEC_INLINE void prefetch_query(const wh_attend_job *job, int r) {
    enum { AHEAD = 12 };
    if (r + AHEAD >= job->row_count) return;
    int bytes = job->head->head_dim * wh_type_bytes(job->head->query_type);
    prefetch_bytes(job->rows[r + AHEAD].query, bytes);
}

/* Makes row r of a product's left-hand matrix, and gives its address. */
VEC_INLINE char *load_operand(char *rows, int r, wh_type type, const char *from, wh_type from_type,
                              int width) {
    char *row = rows + r * wh_operand_bytes(width, type);
    int bytes = width * wh_type_bytes(type);
    if (type == from_type && bytes % VEC_BYTES == 0) /* a call of memcpy would take longer */
        for (int at = 0; at < bytes; at += VEC_BYTES)
            vec_store(row + at, vec_settle(vec_load(from + at)));
    else KERNEL(convert)(row, type, from, from_type, width);
    memset(row + bytes, 0, sizeof(float));
    return row;
}

VEC_INLINE const char *read_tile(bool plain, const wh_attend_job *job, bool values,
                                 const wh_tile *tile, wh_product *product) {
    kv_side s = side_of(job, values);
    if (plain || (s.tiles->packed && !is_widened(s)))
        return packed_tile(s.tiles, tile->kv_head, tile->start);
    return KERNEL(make_panel)(job, values, tile, product);
}

#endif
