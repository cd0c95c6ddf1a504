/* What a wh_linear holds: tiles of WH_TILE outputs, each a panel over all the inputs. */
#ifndef WH_NN_MATRIX_H
#define WH_NN_MATRIX_H

#include "kernels/kernels.h"
#include "nn/linear.h"

/* A tile's outputs. Each part starts a new tile, so a part's last tile may have fewer. */
typedef struct wh_outputs {
    int first, count;
} wh_outputs;

struct wh_linear {
    const wh_kernels *kernels;
    int heads;                       /* 1 for a plain matrix */
    int inputs, outputs, tile_count; /* of each head */
    wh_panel panel;
    char *weights;           /* [heads][tile_count][panel.bytes] */
    wh_standards *standards; /* [heads][groups], for int8 */
    float *bias;             /* [outputs], or NULL */
    const wh_linear *next;   /* in its arena, and so most likely the next to be applied; or NULL */
    wh_outputs tiles[];
};

static inline char *wh_panel_at(const wh_linear *linear, int head, int64_t tile) {
    return linear->weights + ((int64_t)head * linear->tile_count + tile) * linear->panel.bytes;
}

static inline bool wh_is_grouped(const wh_linear *linear) { return linear->panel.type == WH_INT8; }

static inline wh_input_group wh_group_of(const wh_linear *linear, int head, int index) {
    return (wh_input_group){(int)wh_min(WH_GROUP, linear->inputs - index * WH_GROUP),
                            linear->standards + head * wh_ceil_div(linear->inputs, WH_GROUP) +
                                index};
}

/* Sets an int8 matrix's standards from a sample of its outputs. The parts have been checked. */
wh_status wh_find_standards(const wh_linear *linear, const wh_weight_reader *reader,
                            const wh_linear_part *parts, int count, int64_t head_stride);

#endif
