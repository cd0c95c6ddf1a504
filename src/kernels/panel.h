/* The packed layout of a product's right-hand matrix, which is the same on every instruction set.
 *
 * A panel is [depth / pack][columns][pack]: columns lie along the vector lanes, and a lane holds
 * `pack` neighbouring depths. A product is then "broadcast, multiply, add", with no sum across
 * lanes. In a tile of keys the columns are tokens and the depth is head_dim; in a tile of values
 * the columns are value_dim and the depth is tokens. */
#ifndef WH_KERNELS_PANEL_H
#define WH_KERNELS_PANEL_H

#include "base/sizes.h"

enum {
    WH_TILE = 64,           /* tokens */
    WH_COLUMN_MULTIPLE = 16 /* the lanes of the widest vector */
};

typedef struct wh_panel {
    wh_type type;
    int pack;
    int step_bytes; /* from one group of `pack` depths to the next */
    int64_t bytes;
} wh_panel;

static inline wh_panel wh_panel_of(wh_type type, int depth, int columns) {
    int pack = type == WH_BF16 ? 2 : 1;
    int step_bytes = (int)wh_round_up(columns, WH_COLUMN_MULTIPLE) * pack * wh_type_bytes(type);
    return (wh_panel){type, pack, step_bytes, wh_ceil_div(depth, pack) * step_bytes};
}

static inline wh_panel wh_key_panel(wh_type type, int head_dim) {
    return wh_panel_of(type, head_dim, WH_TILE);
}

static inline wh_panel wh_value_panel(wh_type type, int value_dim) {
    return wh_panel_of(type, WH_TILE, value_dim);
}

/* Zero columns, or depths, begin to end - 1. */
void wh_erase_columns(const wh_panel *panel, char *data, int begin, int end);
void wh_erase_depths(const wh_panel *panel, char *data, int begin, int end);

#endif
