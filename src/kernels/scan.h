/* Estimating, from their sketches, the softmax weight that some query rows give to tiles. */
#ifndef WH_KERNELS_SCAN_H
#define WH_KERNELS_SCAN_H

#include "kernels/job.h"

enum { WH_SCAN_ROWS = 4 };     /* a scan takes rows in runs of so many */
enum { WH_SCAN_HIGHEST = 90 }; /* a key's weight stops at this power of 2 */

static inline int wh_scan_runs(int rows) { return (rows + WH_SCAN_ROWS - 1) / WH_SCAN_ROWS; }

typedef float wh_row_floats __attribute__((vector_size(WH_SCAN_ROWS * sizeof(float))));

/* A run of rows, ready to scan. A key's weight is 2 ^ (scale_log2 * score - shift). */
typedef struct wh_scan_queries {
    wh_row_floats shifts; /* set by the caller, after begin_scan */
    wh_row_floats norms, scales, first_means;
    /* The f32 [WH_SCAN_ROWS][padded width] queries times scale_log2, and then their tables. */
    char data[];
} wh_scan_queries;

/* A row has a table of 16 bytes for each two depths. */
static inline int wh_scan_queries_bytes(int head_dim) {
    return (int)sizeof(wh_scan_queries) + WH_SCAN_ROWS * wh_padded_width(head_dim) * (4 + 16 / 2);
}

static inline wh_scan_queries *wh_scan_run(char *queries, int head_dim, int run) {
    return (wh_scan_queries *)(queries + run * wh_scan_queries_bytes(head_dim));
}

/* The range in which a run's weights for a tile are likely to be. Past the last row they are 0. */
typedef struct wh_tile_weights {
    wh_row_floats least, most;
} wh_tile_weights;

typedef struct wh_scan {
    const wh_head *head;
    const wh_row *rows; /* they have no list, and see all the tiles but for their masks */
    int row_count;
    char *queries; /* a wh_scan_queries for each run, aligned to WH_LINE */

    wh_tiles sketches;
    int first, count;         /* tiles */
    wh_tile_weights *weights; /* out, [count][runs] */
} wh_scan;

#endif
