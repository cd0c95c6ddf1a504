/* The int8 and int4 formats' rotation, levels and rounding. docs/numerics.md gives the reasons. */
#ifndef WH_KERNELS_CODES_H
#define WH_KERNELS_CODES_H

#include <math.h>

#include "kernels/isa/elements.h"

/* Against a panel of codes, a product's A is codes too: bytes, or int16 where there is no product
 * of bytes. Those are as fine as the multiplier and an int32 sum over the widest key allow. */
#ifdef VEC_INT8_DOT
enum { CODE_BYTES = 1, LARGEST_QUERY_CODE = INT8_MAX, LARGEST_WEIGHT_CODE = UINT8_MAX };
#else
enum {
    CODE_BYTES = 2,
    LARGEST_QUERY_CODE =
        VEC_LARGEST_PRODUCT / (VEC_LARGEST_PRODUCT > INT16_MAX ? WH_MAX_DIM : 1) / 128,
    LARGEST_WEIGHT_CODE = LARGEST_QUERY_CODE
};
#endif

VEC_INLINE int operand_bytes(wh_type type) {
    return type == WH_INT8 ? CODE_BYTES : wh_type_bytes(type);
}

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
VEC_INLINE void transform_block(float *to, const float *x, int size) {
    vec v[WH_GROUP / VEC_LANES];
    int count = size / VEC_LANES;
    UNROLLED_FOR (int i = 0; i < count; i++) {
        v[i] = vec_load(x + i * VEC_LANES) * (float)(1 / sqrt(size));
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
    UNROLLED_FOR (int i = 0; i < count; i++) vec_store(to + i * VEC_LANES, v[i]);
}

/* Spreads each element over its block. The blocks are of `most`, and then of the powers of two that
 * make up the rest. width is a multiple of 16. */
VEC_INLINE void rotate_blocks(float *to, const float *x, int width, int most) {
    int i = 0;
    for (; i + most <= width; i += most) transform_block(to + i, x + i, most);
    UNROLLED_FOR (int bit = __builtin_ctz(most) - 1; bit >= 4; bit--) {
        if (!(width >> bit & 1)) continue;
        transform_block(to + i, x + i, 1 << bit);
        i += 1 << bit;
    }
}

VEC_INLINE void hadamard(float *x, int width) { rotate_blocks(x, x, width, WH_ROTATED_BLOCK); }

/* A row as f32, with zeros up to the width of its codes, which it returns. */
VEC_INLINE int load_padded(float *to, wh_type type, const char *from, int width) {
    int padded = wh_coded_width(width);
    for (int i = 0; i < padded; i += VEC_LANES)
        vec_store(to + i, load_elements(type, from + i * wh_type_bytes(type), width - i));
    return padded;
}

#define SMALLEST 1e-30f /* keeps a reciprocal finite */

/* Added to a size below 2^22, it leaves the nearest integer in the float's low bits. */
#define ROUNDER 0x1.8p23f

/* Stores lanes that hold codes in their low bits as a product's A. Each four int16 are the even two
 * and then the odd two, as a lane of B is split. */
VEC_INLINE void store_codes(char *to, vec codes) {
    if (CODE_BYTES == 1) vec_store_u8(to, (uvec)codes);
    else vec_store_u16(to, (uvec)vec_zip32(codes, vec_swap(codes, 2), 0) & 0xffff);
}

/* The largest size among x[width], or infinity if any is not finite. */
VEC_INLINE float largest_size(const float *x, int width) {
    vec most = vec_splat(SMALLEST), zeros = vec_splat(0);
    for (int i = 0; i < width; i += VEC_LANES) {
        most = vec_max(absolute(vec_load(x + i)), most);
        zeros = vec_fma(vec_load(x + i), vec_splat(0), zeros);
    }
    return vec_max_of(vec_select(zeros == 0, most, vec_splat(INFINITY)));
}

/* Writes a byte for each of x[width] and returns their scale. A row that is not finite gets an
 * infinite scale, so that it spoils exactly the outputs that see it. */
VEC_INLINE float encode_int8(const float *x, int width, float largest, uint8_t *codes) {
    float inverse = INT8_MAX / largest;
    for (int i = 0; i < width; i += VEC_LANES)
        vec_store_u8(codes + i,
                     inverse > 0 ? (uvec)(vec_load(x + i) * inverse + ROUNDER) : (uvec){0});
    return largest / INT8_MAX;
}

/* The same for a row of A. Its start is for a product whose B has 128 added to every code. */
VEC_INLINE wh_factors encode_operand(const float *x, int width, float largest, float largest_code,
                                     char *codes) {
    float inverse = largest_code / largest;
    vec totals = {0};
    for (int i = 0; i < width; i += VEC_LANES) {
        vec code = (inverse > 0 ? vec_load(x + i) * inverse : vec_splat(0)) + ROUNDER;
        store_codes(codes + i * CODE_BYTES, code);
        totals += code - ROUNDER;
    }
    return (wh_factors){largest / largest_code, 0, -128 * (int32_t)vec_sum_of(totals)};
}

/* From one query's codes to the next's. */
VEC_INLINE int query_code_stride(const wh_head *head) {
    return wh_operand_bytes(head->head_dim * CODE_BYTES, WH_INT8);
}

#endif
