/* The primitives of vec.h in NEON, with or without its dot-product and BF16 extensions. */
#include <arm_neon.h>

enum { VEC_LANES = 4, VEC_REGISTERS = 32, VEC_BLOCK_ROWS = 6, VEC_SLICE_BYTES = 32768 };
enum { VEC_STREAMS = 1 };
#include "simd/vec.h"

VEC_INLINE vec vec_fma(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }

/* Neither of NEON's maximum instructions gives b for every NaN. */
VEC_INLINE vec vec_max(vec a, vec b) { return vec_select(a > b, a, b); }
VEC_INLINE vec vec_min(vec a, vec b) { return vminq_f32(a, b); }
VEC_INLINE float vec_max_of(vec x) { return vmaxvq_f32(x); }
VEC_INLINE float vec_sum_of(vec x) { return vaddvq_f32(x); }

VEC_INLINE vec vec_fraction(vec x) { return x - vrndmq_f32(x); }

VEC_INLINE vec vec_scale2(vec p, vec x) {
    uvec exponent = (uvec)vcvtmq_s32_f32(x) << 23; /* 0 for NaN */
    return (vec)(((uvec)p + exponent) & ~(uvec)(x < VEC_LOWEST_EXPONENT));
}

/* Halves go through memory as bytes, which need no alignment. */
VEC_INLINE vec vec_load_f16(const void *from) { return vcvt_f32_f16((float16x4_t)vld1_u8(from)); }
VEC_INLINE void vec_store_f16(void *to, vec x) { vst1_u8(to, (uint8x8_t)vcvt_f16_f32(x)); }
VEC_INLINE uvec vec_load_u16(const void *from) { return vmovl_u16((uint16x4_t)vld1_u8(from)); }
VEC_INLINE void vec_store_u16(void *to, uvec x) { vst1_u8(to, (uint8x8_t)vmovn_u32(x)); }

VEC_INLINE uvec vec_load_u8(const void *from) {
    uint32_t bytes;
    memcpy(&bytes, from, sizeof bytes);
    return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(bytes))));
}

VEC_INLINE vec vec_shuffle_bytes(vec x, vec index) {
    return (vec)vqtbl1q_u8((uint8x16_t)x, (uint8x16_t)index);
}

#include "simd/one_block.h"

#ifndef VEC_INT8_DOT
#define VEC_LARGEST_PRODUCT INT16_MAX

VEC_INLINE vec vec_dot_i16(vec sum, vec a, vec b) {
    return (vec)vpadalq_s16((ivec)sum, vmulq_s16((int16x8_t)a, (int16x8_t)b));
}
#else
/* The instruction takes two signed operands, so u * s is (u - 128) * s - (-128 * s). */
VEC_INLINE vec vec_dot_u8i8(vec sum, vec unsigned_bytes, vec signed_bytes) {
    int8x16_t lowest = vdupq_n_s8(INT8_MIN), s = (int8x16_t)signed_bytes;
    return (vec)(vdotq_s32((ivec)sum, (int8x16_t)unsigned_bytes ^ lowest, s) -
                 vdotq_s32((ivec){0}, lowest, s));
}

VEC_INLINE vec vec_round_u8(vec a, vec b, vec c, vec d) {
    uint16x8_t low = vqmovn_high_u32(vqmovn_u32(vcvtnq_u32_f32(a)), vcvtnq_u32_f32(b));
    uint16x8_t high = vqmovn_high_u32(vqmovn_u32(vcvtnq_u32_f32(c)), vcvtnq_u32_f32(d));
    return (vec)vqmovn_high_u16(vqmovn_u16(low), high);
}
#endif

#ifdef VEC_BF16_DOT
/* Given the intrinsic, gcc 12 loads a constant operand as if it were f16. */
VEC_INLINE vec vec_dot_bf16(vec sum, vec a, vec b) {
    __asm__("bfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
    return sum;
}

VEC_INLINE vec vec_round_bf16(vec low, vec high) {
    return vreinterpretq_f32_bf16(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(low), high));
}
#endif
