/* The packed layout of a product's right-hand matrix, which is the same on every instruction set.
 *
 * A panel is [depth / pack][columns][pack]: columns lie along the vector lanes, and a lane holds
 * `pack` neighbouring depths. A product is then "broadcast, multiply, add", with no sum across
 * lanes. In a tile of keys the columns are tokens and the depth is head_dim; in a tile of values
 * the columns are value_dim and the depth is tokens.
 *
 * A panel of int8 or int4 codes is followed by an f32 scale for each token and, for keys, by the
 * tile's bf16 anchor. A token is anchor + H (scale * codes), where H is the Walsh-Hadamard
 * transform of each block of 32 dimensions, and of a last block of 16. */
#ifndef WH_KERNELS_PANEL_H
#define WH_KERNELS_PANEL_H

#include "base/sizes.h"

enum {
    WH_TILE = 64,            /* tokens */
    WH_COLUMN_MULTIPLE = 16, /* the lanes of the widest vector */
    WH_ROTATED_BLOCK = 32,
    WH_OUTLIER_MEDIANS = 6, /* an int8 anchor keeps the elements this far above the median size */
};

typedef struct wh_panel {
    wh_type type;
    int pack;
    int step_bytes;                   /* from one group of `pack` depths to the next */
    int scales_offset, anchor_offset; /* 0 where there are none */
    int64_t bytes;
} wh_panel;

static inline bool wh_is_coded(wh_type type) { return type == WH_INT8 || type == WH_INT4; }

/* A coded row is padded with zeros before it is rotated. */
WH_ANY_DEVICE int wh_coded_width(int width) { return (width + 15) & -16; }

static inline wh_panel wh_panel_of(wh_type type, int depth, int columns) {
    int pack = type == WH_INT4 ? 8 : type == WH_INT8 ? 4 : type == WH_BF16 ? 2 : 1;
    int step_bytes = (int)wh_round_up(columns, WH_COLUMN_MULTIPLE) * (type == WH_F16 ? 2 : 4);
    return (wh_panel){type, pack, step_bytes, 0, 0, wh_ceil_div(depth, pack) * step_bytes};
}

wh_panel wh_key_panel(wh_type type, int head_dim);
wh_panel wh_value_panel(wh_type type, int value_dim);

/* Where a depth lies in its lane. Of an int4 lane's 8, the first 4 are its bytes' low nibbles. */
typedef struct wh_bit_field {
    int shift;
    uint32_t mask;
} wh_bit_field;

static inline wh_bit_field wh_depth_field(const wh_panel *panel, int depth) {
    int bits = 32 / panel->pack, index = depth % panel->pack;
    int shift = panel->type == WH_INT4 ? index % 4 * 8 + index / 4 * 4 : index * bits;
    return (wh_bit_field){shift, UINT32_MAX >> (32 - bits) << shift};
}

/* Zero tokens begin to end - 1 of a tile of keys, or of values. */
void wh_erase_columns(const wh_panel *panel, char *data, int begin, int end);
void wh_erase_depths(const wh_panel *panel, char *data, int begin, int end);

#endif
