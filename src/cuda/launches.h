/* The GPU's kernels, and the one argument that each takes. C fills these in, and CUDA reads them.
 *
 * A GPU's page holds the CPU's tiles at the same places, but each token is a row. An int8 tile has
 * the CPU's codes, scales and anchor (kernels/panel.h). */
#ifndef WH_CUDA_LAUNCHES_H
#define WH_CUDA_LAUNCHES_H

#include "attention/rows.h"

enum { WH_WARP = 32, WH_WARPS = 4, WH_THREADS = WH_WARP * WH_WARPS /* of every block */ };

/* Shared memory's rows are this much longer than their content, so that 8 of them use every bank.
 * It is also the size of an asynchronous copy. */
enum { WH_CHUNK = 16 };

enum { WH_MOST_STAGES = 4, WH_MOST_STEP = 64 };

/* The columns of a row that one warp merges. */
enum { WH_MERGE_STRIP = 4 * WH_WARP };

WH_ANY_DEVICE int wh_merge_strips(int value_dim) {
    return (value_dim + WH_MERGE_STRIP - 1) / WH_MERGE_STRIP;
}

WH_ANY_DEVICE int wh_stored_row_bytes(wh_type type, int width) {
    return type == WH_INT8 ? wh_coded_width(width) : 2 * width;
}

/* A sequence's keys and values, for KV head 0. */
typedef struct wh_kv_tiles {
    wh_tiles keys, values;
} wh_kv_tiles;

/* A query row of the block in hand. */
typedef struct wh_block_row {
    const char *query; /* NULL past the block's last */
    char *out;
    float *lse;
    wh_range keys;
} wh_block_row;

/* Byte offsets in shared memory, whose block rows come first. */
typedef struct wh_shared_layout {
    int spoilt; /* a byte for each key of a step */
    int queries;
    int decoded; /* an int8 step's keys and values, in 16 bits */
    int stages, stage_count, stage_bytes;
    int values; /* within a 16-bit step, from its keys; 0 if they are the front of the keys */
    int value_codes, key_scales, value_scales, anchor; /* within an int8 stage */
    int bytes;
} wh_shared_layout;

/* Of the attend and merge kernels. Every pointer, the plan's too, is to the GPU's memory. */
typedef struct wh_attend_launch {
    wh_plan plan;
    wh_head head;
    wh_view q, out;
    float *lse;
    const wh_kv_tiles *tiles; /* [batch], in the order of the plan's members */
    int64_t key_head_stride, value_head_stride;
    float *stacks; /* [blocks of the grid][stack_floats] */
    int64_t stack_floats;
    wh_shared_layout shared;
} wh_attend_launch;

/* One build of the attend kernel. Narrower heads are padded with zeros. */
typedef struct wh_attend_kernel {
    const void *f16, *bf16;
    int key_width, value_width;
    int rows, step; /* those of a block, and the keys that it takes at a time */
} wh_attend_kernel;

/* New tokens that go into one page. The pointers are for KV head 0. */
typedef struct wh_page_write {
    const char *k, *v;
    char *keys, *values;
    int first, count;
} wh_page_write;

typedef struct wh_write_launch {
    const wh_page_write *writes;
    int64_t write_count;
    wh_view k, v;
    wh_page_layout layout;
    int64_t head_stride;
} wh_write_launch;

/* Lists travel as a kernel's argument. That is in order with the stream, is copied into a captured
 * graph, and leaves no host memory to keep alive. */
enum { WH_SHORT_UPLOAD = 2048, WH_LONG_UPLOAD = 31744 };

typedef struct wh_upload_head {
    uint32_t *to;
    int64_t bytes;
} wh_upload_head;

/* From the narrowest and the fewest rows on, and ended by a zeroed one. */
extern const wh_attend_kernel wh_attend_kernels[];
extern const void *const wh_merge_kernel, *const wh_write_kernel;
extern const void *const wh_short_upload_kernel, *const wh_long_upload_kernel;

#endif
