/* 2^x for x below 1, as 2^floor(x) times a polynomial in x - floor(x). It is exactly 1 at 0 and
 * exactly 0 at -infinity, and NaN stays NaN. */
#ifndef WH_KERNELS_EXP2_H
#define WH_KERNELS_EXP2_H

#include "kernels/isa/isa.h"

#define LOG2_E 1.44269504f

/* Relative error 2e-7. */
VEC_INLINE vec exp2_for_f32(vec x) {
    vec f = vec_fraction(x);
    vec p = vec_fma(f, vec_splat(0.00186713958f), vec_splat(0.00901701018f));
    p = vec_fma(p, f, vec_splat(0.0557999275f));
    p = vec_fma(p, f, vec_splat(0.240164446f));
    p = vec_fma(p, f, vec_splat(0.693151312f));
    return vec_scale2(vec_fma(p, f, vec_splat(1)), x);
}

/* Relative error 9e-5, against 4e-3 for the rounding to bf16 that follows. */
VEC_INLINE vec exp2_for_16_bits(vec x) {
    vec f = vec_fraction(x);
    vec p = vec_fma(f, vec_splat(0.0770677332f), vec_splat(0.227644239f));
    p = vec_fma(p, f, vec_splat(0.695116956f));
    return vec_scale2(vec_fma(p, f, vec_splat(1)), x);
}

/* Relative error 2e-3, a half of the step between the largest two of 256 quants. */
VEC_INLINE vec exp2_for_bytes(vec x) {
    vec f = vec_fraction(x);
    vec p = vec_fma(f, vec_splat(0.329932355f), vec_splat(0.665960930f));
    return vec_scale2(vec_fma(p, f, vec_splat(1)), x);
}

VEC_INLINE vec exp2_for(wh_type type, vec x) {
    return type == WH_F32 ? exp2_for_f32(x) : exp2_for_16_bits(x);
}

#endif
