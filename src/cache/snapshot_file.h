/* An open snapshot whose head has been checked. */
#ifndef WH_CACHE_SNAPSHOT_FILE_H
#define WH_CACHE_SNAPSHOT_FILE_H

#include "base/memory.h"
#include "cache/snapshot_format.h"
#include "writehead/snapshot.h"

struct wh_snapshot {
    int descriptor;
    wh_snapshot_info info;
    int layer_count;
    const wh_file_layer *layers; /* in head, like info's arrays */
    int64_t *layer_offsets;      /* [layer_count]: where each one's first record is */
    char *head;
    uint64_t head_checksum;
    wh_buffer record;
    char path[];
};

/* Reads and checks one page of a layer that has this layout. *record is valid until the next. */
wh_status wh_snapshot_read_page(wh_snapshot *snapshot, int layer, int page,
                                const wh_page_layout *layout, wh_paged *record);

#endif
