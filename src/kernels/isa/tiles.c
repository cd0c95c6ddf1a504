/* Makes a panel, in the job's scratch memory, of a tile that is stored as rows. */
#include "kernels/isa/tiles.h"

/* A vector of tokens is packed at once, so rows in smaller pages are brought together first. Pages
 * before the job's first key need not exist. */
static void gather(const wh_job *job, const wh_tiles *tiles, int start, wh_packing *packing) {
    size_t bytes = (size_t)packing->width * wh_type_bytes(packing->from_type);
    packing->from = job->gathered;
    packing->from_stride = (int64_t)bytes;
    for (int i = 0; i < packing->count; i++) {
        if (start + i < job->begin) memset(job->gathered + i * bytes, 0, bytes);
        else memcpy(job->gathered + i * bytes, wh_row_address(tiles, start + i), bytes);
    }
}

/* With few rows most of the time is spent packing, so that prefetches too. */
static int64_t distance_ahead(const wh_product *product, const wh_packing *packing) {
    const wh_scattered *rows = &product->scattered;
    int64_t offset = packing->first * packing->from_stride;
    if (packing->first < rows->count)
        return (intptr_t)wh_row_address(rows->tiles, rows->first + packing->first) -
               (intptr_t)packing->from;
    return offset < product->prefetch.bytes
               ? (intptr_t)product->prefetch.start + offset - (intptr_t)packing->from
               : 0;
}

const char *KERNEL(make_panel)(const wh_job *job, bool values, const wh_tile *tile,
                               const wh_product *product) {
    enum { FEW_ROWS = 12 };
    side s = side_of(job, values);
    void (*pack)(const wh_packing *) = values ? KERNEL(pack_depths) : KERNEL(pack_columns);
    wh_packing packing = {.from_type = s.panel->type,
                          .from_stride = s.tiles->token_stride,
                          .count = tile->count,
                          .width = s.width,
                          .to = job->tile,
                          .panel = s.panel};
    int page_tokens = s.tiles->page_tokens;
    if (page_tokens && (page_tokens % WH_COLUMN_MULTIPLE || tile->start < job->begin)) {
        gather(job, s.tiles, tile->start, &packing);
        pack(&packing);
        return job->tile;
    }
    int run = page_tokens % WH_TILE ? WH_COLUMN_MULTIPLE : WH_TILE; /* tokens with one stride */
    for (; packing.first < tile->count; packing.first += run) {
        packing.from = wh_row_address(s.tiles, tile->start + packing.first);
        bool is_panel = values && run == WH_TILE && s.panel->pack == 1 &&
                        packing.from_stride == s.panel->step_bytes &&
                        s.width % WH_COLUMN_MULTIPLE == 0;
        if (is_panel && (tile->rows <= FEW_ROWS || (uintptr_t)packing.from % WH_LINE == 0))
            return packing.from;
        packing.count = (int)wh_min(run, tile->count - packing.first);
        packing.ahead = tile->rows <= FEW_ROWS ? distance_ahead(product, &packing) : 0;
        pack(&packing);
    }
    return job->tile;
}
