/* Makes a panel, in the job's scratch memory, of a tile that is stored as rows. */
#include "kernels/isa/tiles.h"

#include "kernels/isa/elements.h"

VEC_INLINE void copy_row(char *to, const char *from, int bytes, const char *prefetch) {
    int at = 0;
    for (; at + VEC_BYTES <= bytes; at += VEC_BYTES) {
        __builtin_prefetch(prefetch + at);
        vec_store(to + at, vec_load(from + at));
    }
    if (at < bytes) vec_store(to + at, vec_load_bytes(from + at, bytes - at));
}

/* Brings together a tile's rows from another engine's pages. Pages before the job's first key need
 * not exist. Meanwhile it prefetches the rows that are read next. */
static void gather(const wh_job *job, bool values, const wh_tile *tile, wh_packing *packing) {
    side s = side_of(job, values);
    wh_segment segment = segment_at(job, tile->start);
    bool last = tile->start + WH_TILE >= segment.end;
    const wh_tiles *next = side_of(job, values != last).tiles;
    int ahead = last && !values ? segment.begin - tile->start : WH_TILE;
    int bytes = s.width * wh_type_bytes(s.panel->type);
    packing->from = job->gathered;
    packing->from_stride = wh_round_up(bytes, VEC_BYTES);
    for (int i = 0, key = tile->start; i < tile->count; i++, key++) {
        char *to = job->gathered + i * packing->from_stride;
        int later = (int)wh_min(wh_max(key + ahead, job->begin), job->end - 1);
        if (key < job->begin) memset(to, 0, bytes);
        else copy_row(to, wh_row_address(s.tiles, key), bytes, wh_row_address(next, later));
    }
}

const char *KERNEL(make_panel)(const wh_job *job, bool values, const wh_tile *tile,
                               wh_span *prefetch) {
    enum { FEW_ROWS = 6 };
    side s = side_of(job, values);
    wh_packing packing = {.from_type = s.panel->type,
                          .from_stride = s.tiles->token_stride,
                          .count = tile->count,
                          .width = s.width,
                          .to = job->tile,
                          .panel = s.panel};

    if (s.tiles->pages) {
        gather(job, values, tile, &packing);
    } else {
        packing.from = wh_row_address(s.tiles, tile->start);
        bool is_panel = values && s.panel->pack == 1 &&
                        packing.from_stride == s.panel->step_bytes &&
                        s.width % WH_COLUMN_MULTIPLE == 0;
        if (is_panel && (tile->rows <= FEW_ROWS || (uintptr_t)packing.from % WH_LINE == 0))
            return packing.from;
        /* With few rows most of the time is spent packing, so that prefetches too. */
        if (prefetch->start && (tile->rows <= FEW_ROWS || !prefetch->bytes))
            packing.ahead = (intptr_t)prefetch->start - (intptr_t)packing.from;
    }
    (values ? KERNEL(pack_depths) : KERNEL(pack_columns))(&packing);
    return job->tile;
}
