/* Attention's unit of work: a range of one KV head's keys, against query rows that share them.
 *
 * Keys are cut into segments at fixed positions. A segment gives each row a softmax state, and
 * states are folded along one fixed binary tree over the segments. A job computes a node of that
 * tree, so how the work is divided never changes a bit of the result. */
#ifndef WH_KERNELS_JOB_H
#define WH_KERNELS_JOB_H

#include "kernels/panel.h"

enum { WH_SEGMENT = 512, WH_SEGMENT_TILES = WH_SEGMENT / WH_TILE };

/* Where the tree divides segments begin to end - 1: at the multiple of the highest power of two. */
static inline int wh_tree_split(int begin, int end) {
    int level = 31 - __builtin_clz(begin ^ (end - 1));
    return (end - 1) >> level << level;
}

/* The states that a row needs at once, to walk a tree over this many segments. */
static inline int wh_tree_levels(int segments) { return 33 - __builtin_clz(segments | 1); }

/* A row's state is an array of floats: the largest score m, the sum of the weights
 * exp(scale * (score - m)), and from WH_STATE_VALUES on the weighted sum of the values.
 * A state whose sum is 0 has seen no key, and its other entries mean nothing. */
enum { WH_STATE_MAX, WH_STATE_SUM, WH_STATE_VALUES = WH_COLUMN_MULTIPLE };

static inline int wh_state_floats(int value_dim) {
    return WH_STATE_VALUES + (int)wh_round_up(value_dim, WH_COLUMN_MULTIPLE);
}

/* Rows of scratch memory are a line longer than they need be, to spread them over the CPU cache. */
enum { WH_SCORE_STRIDE = WH_SEGMENT + WH_LINE / sizeof(float) };

static inline int wh_operand_bytes(int head_dim, wh_type type) {
    return (int)wh_round_up(head_dim * wh_type_bytes(type), WH_LINE) + WH_LINE;
}

/* What all the jobs of a call have in common. */
typedef struct wh_head {
    int head_dim, value_dim;
    float scale_log2; /* scale * log2(e) */
    wh_type query_type;
    wh_type operand_type; /* of the queries and the weights, inside the products */
    wh_panel keys, values;
} wh_head;

typedef struct wh_row {
    const char *query;
    int begin, end; /* it sees keys begin to end - 1 */
} wh_row;

/* One KV head's keys, or its values: tiles in pages, or else one row a token. */
typedef struct wh_tiles {
    char *data;
    const int32_t *pages; /* NULL for rows */
    int64_t stride;       /* bytes from one token, or one page of a slab, to the next */
    int slab_shift;       /* a slab is 2 ^ slab_shift pages */
    int64_t slab_stride;
} wh_tiles;

static inline char *wh_page_address(const wh_tiles *tiles, int32_t page) {
    int32_t slab = page >> tiles->slab_shift;
    return tiles->data + slab * tiles->slab_stride +
           (page - (slab << tiles->slab_shift)) * tiles->stride;
}

/* The row of this token, or the tile that holds it. */
static inline char *wh_tile_address(const wh_tiles *tiles, int token) {
    if (!tiles->pages) return tiles->data + token * tiles->stride;
    return wh_page_address(tiles, tiles->pages[token / WH_TILE]);
}

typedef struct wh_job {
    const wh_head *head;
    const wh_row *rows;
    int row_count;
    wh_tiles keys, values;
    int begin, end; /* keys; all within one node of the tree, and each seen by some row */

    /* Scratch memory, aligned to WH_LINE. */
    char *queries; /* [row_count][wh_operand_bytes] */
    float *scores; /* [row_count][WH_SCORE_STRIDE] */
    char *tile;    /* the larger of the two panels */
    float *spare;  /* [wh_tree_levels - 1][row_count][wh_state_floats] */
    float *states; /* [row_count][wh_state_floats] */
} wh_job;

#endif
