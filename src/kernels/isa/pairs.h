/* A group of a matrix's inputs, as the left-hand side of its product with int8 weights.
 *
 * vec_dot_pairs multiplies bytes without widening them, but adds each two neighbouring products in
 * 16 bits. Against weights of up to 255, that is exact while the two inputs' sum is within 128 of
 * zero, as about 96% are. In the other pairs the second input is set aside: it is replaced by 0,
 * and multiplied in a further step, beside a 0. So the sums are those of any other product. */
#ifndef WH_KERNELS_PAIRS_H
#define WH_KERNELS_PAIRS_H

#include "kernels/isa/quants.h"

#ifndef VEC_PAIR_DOT
enum {
    HAS_PAIR_DOT = false,
    INPUT_BYTES = QUANT_BYTES,
    INPUT_GROUP_BYTES = WH_MAX_GROUP * QUANT_BYTES
};

#else
typedef struct paired_inputs {
    _Alignas(WH_LINE) char quants[WH_MAX_GROUP];
    uint64_t steps; /* a bit for each step of the panel that has inputs set aside */
    uint32_t aside[WH_MAX_GROUP / 4]; /* a lane of A for each of those bits */
} paired_inputs;

enum { HAS_PAIR_DOT = true, INPUT_BYTES = 1, INPUT_GROUP_BYTES = sizeof(paired_inputs) };

/* Given a row's first `width` quants, fills in the rest of it. */
VEC_INLINE void set_aside(char *row, int width) {
    paired_inputs *inputs = (paired_inputs *)row;
    enum { LARGEST_SUM = 128 }; /* 128 x 255 fits in an int16 */
    uint32_t lanes[WH_MAX_GROUP / 4];
    uint64_t steps = 0;
    if (width % VEC_BYTES) memset(inputs->quants + width, 0, VEC_BYTES / 2);
    for (int i = 0; i < width; i += VEC_BYTES) {
        hvec pairs = (hvec)vec_load(inputs->quants + i);
        svec sums = ((svec)(pairs << 8) >> 8) + ((svec)pairs >> 8);
        hvec aside = pairs & 0xff00 & (hvec)((sums > LARGEST_SUM) | (sums < -LARGEST_SUM));
        vec_store(inputs->quants + i, (vec)(pairs ^ aside));
        vec_store(lanes + i / 4, (vec)aside);
        steps |= (uint64_t)vec_mask_bits((ivec)aside != 0) << i / 4;
    }
    inputs->steps = steps;
    for (uint32_t *to = inputs->aside; steps; steps &= steps - 1)
        *to++ = lanes[__builtin_ctzll(steps)];
}

/* sums[WH_TILE] = start + the products of the inputs that were set aside, with a tile's group. */
VEC_INLINE void multiply_aside(const char *row, int32_t start, const char *weights, int32_t *sums) {
    const paired_inputs *inputs = (const paired_inputs *)row;
    enum { VECTORS = WH_TILE / VEC_LANES };
    vec totals[VECTORS];
    UNROLLED_FOR (int v = 0; v < VECTORS; v++) totals[v] = vec_broadcast(&start);
    const uint32_t *lane = inputs->aside;
    for (uint64_t steps = inputs->steps; steps; steps &= steps - 1, lane++) {
        const char *step = weights + __builtin_ctzll(steps) * VECTORS * VEC_BYTES;
        UNROLLED_FOR (int v = 0; v < VECTORS; v++)
            totals[v] =
                vec_dot_pairs(totals[v], vec_load(step + v * VEC_BYTES), vec_broadcast(lane));
    }
    UNROLLED_FOR (int v = 0; v < VECTORS; v++)
        vec_store(sums + v * VEC_LANES, vec_settle(totals[v]));
}
#endif

#endif
