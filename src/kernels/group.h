/* The layout of an int8 weight matrix. docs/weights.md gives the reasons.
 *
 * A tile's inputs are cut into groups. In each, an output's weights are
 *
 *     means + spreads * H (scale * codes)
 *
 * where H is the Walsh-Hadamard transform of the group or, in a short last group, of the blocks
 * that the bits of its width give. H is its own transpose, so their product with inputs x is
 *
 *     means . x + scale * codes . H (spreads * x).
 *
 * A group is a panel of the codes plus 128, followed by an f32 scale for each output. */
#ifndef WH_KERNELS_GROUP_H
#define WH_KERNELS_GROUP_H

#include "kernels/panel.h"

enum { WH_GROUP = 256 }; /* inputs */

/* What all the outputs have in common. Past a group's width, a mean is 0. No spread is 0. */
typedef struct wh_standards {
    float means[WH_GROUP], spreads[WH_GROUP];
} wh_standards;

typedef struct wh_input_group {
    int width;
    const wh_standards *standards;
} wh_input_group;

static inline int wh_group_scales_offset(int width) { return wh_coded_width(width) * WH_TILE; }

/* The bytes of a tile's first `inputs`. */
static inline int64_t wh_grouped_bytes(int inputs) {
    return (wh_coded_width(inputs) + wh_ceil_div(inputs, WH_GROUP) * (int)sizeof(float)) * WH_TILE;
}

#endif
