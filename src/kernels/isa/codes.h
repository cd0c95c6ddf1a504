/* The int8 and int4 formats' rotation and levels. docs/numerics.md gives the reasons. */
#ifndef WH_KERNELS_CODES_H
#define WH_KERNELS_CODES_H

#include "kernels/isa/elements.h"

/* The same 16 bytes in every block of a vector. */
#define EVERY_BLOCK(...)                                                                           \
    { __VA_ARGS__, __VA_ARGS__, __VA_ARGS__, __VA_ARGS__ }

/* An int4 code is a sign bit over the index of one of these magnitudes. */
static const int8_t int4_levels[] =
    EVERY_BLOCK(6, 18, 31, 44, 58, 75, 96, 127, -6, -18, -31, -44, -58, -75, -96, -127);

/* The low (half 0) or high nibble of each byte, as an int8 with `flip` added modulo 256. */
VEC_INLINE vec expand_int4(vec codes, int half, uint32_t flip) {
    uvec nibbles = (uvec)codes >> 4 * half & 0x0f0f0f0f;
    return vec_shuffle_bytes((vec)((uvec)vec_load(int4_levels) ^ flip), (vec)nibbles);
}

/* The orthonormal Walsh-Hadamard transform of `size` floats. It is its own inverse. */
VEC_INLINE void transform_block(float *x, int size) {
    vec v[WH_ROTATED_BLOCK / VEC_LANES];
    int count = size / VEC_LANES;
    UNROLLED_FOR (int i = 0; i < count; i++) {
        v[i] = vec_load(x + i * VEC_LANES) * (size == 32 ? 0.176776695f : 0.25f);
        UNROLLED_FOR (int level = 0; level < __builtin_ctz(VEC_LANES); level++) {
            vec sign =
                vec_select((vec_lane_numbers() >> level & 1) == 0, vec_splat(1), vec_splat(-1));
            v[i] = vec_fma(v[i], sign, vec_swap(v[i], 1 << level));
        }
    }
    UNROLLED_FOR (int level = 0; level < __builtin_ctz(count); level++) {
        UNROLLED_FOR (int i = 0; i < count; i++) {
            int partner = i ^ 1 << level;
            if (partner < i) continue;
            vec sum = v[i] + v[partner];
            v[partner] = v[i] - v[partner];
            v[i] = sum;
        }
    }
    UNROLLED_FOR (int i = 0; i < count; i++) vec_store(x + i * VEC_LANES, v[i]);
}

/* Spreads each element over its block, in place. width is a multiple of 16. */
VEC_INLINE void hadamard(float *x, int width) {
    int at = 0;
    for (; at + WH_ROTATED_BLOCK <= width; at += WH_ROTATED_BLOCK)
        transform_block(x + at, WH_ROTATED_BLOCK);
    if (at < width) transform_block(x + at, WH_ROTATED_BLOCK / 2);
}

/* A row as f32, with zeros up to the width of its codes, which it returns. */
VEC_INLINE int load_padded(float *to, wh_type type, const char *from, int width) {
    int padded = wh_coded_width(width);
    for (int i = 0; i < padded; i += VEC_LANES)
        vec_store(to + i, load_elements(type, from + i * wh_type_bytes(type), width - i));
    return padded;
}

#endif
