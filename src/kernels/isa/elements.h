/* Loading and storing a vector of any element type, whole or in part. */
#ifndef WH_KERNELS_ELEMENTS_H
#define WH_KERNELS_ELEMENTS_H

#include "kernels/isa/isa.h"

VEC_INLINE vec absolute(vec x) { return (vec)((uvec)x & 0x7fffffff); }

/* Rounds to nearest even, in each lane's low half. Unlike the AVX-512 instruction it keeps
 * subnormals, so stored bits are the same on every instruction set. */
VEC_INLINE uvec bf16_bits(vec x) {
    uvec bits = (uvec)x;
    uvec rounded = bits + 0x7fff + (bits >> 16 & 1);
    ivec is_nan = (ivec)(bits & 0x7fffffff) > 0x7f800000;
    return (uvec)vec_select(is_nan, (vec)(bits | 0x400000), (vec)rounded) >> 16;
}

/* A lane of a panel holds two bf16 elements, or one of another type. */
VEC_INLINE wh_type lane_type(wh_type type) { return type == WH_BF16 ? WH_F32 : type; }

/* The first `count` elements, then zeros. count may be outside 0 .. VEC_LANES. */
VEC_INLINE vec load_elements(wh_type type, const void *from, int64_t count) {
    vec part;
    if (count < VEC_LANES) {
        part = vec_load_bytes(from, (int)wh_max(count, 0) * wh_type_bytes(type));
        from = &part;
    }
    if (type == WH_F16) return vec_load_f16(from);
    return type == WH_BF16 ? (vec)(vec_load_u16(from) << 16) : vec_load(from);
}

/* The first `count` lanes. count may be above VEC_LANES. */
VEC_INLINE void store_elements(wh_type type, void *to, vec x, int64_t count) {
    vec part;
    void *whole = count < VEC_LANES ? &part : to;
    if (type == WH_F16) vec_store_f16(whole, x);
    else if (type == WH_BF16) vec_store_u16(whole, bf16_bits(x));
    else vec_store(whole, x);
    if (count < VEC_LANES) memcpy(to, &part, count * wh_type_bytes(type));
}

/* Makes row r of a product's left-hand matrix, and gives its address. */
VEC_INLINE char *load_operand(char *rows, int r, wh_type type, const char *from, wh_type from_type,
                              int width) {
    char *row = rows + r * wh_operand_bytes(width, type);
    KERNEL(convert)(row, type, from, from_type, width);
    memset(row + width * wh_type_bytes(type), 0, sizeof(float));
    return row;
}

#endif
