/* Reducing four vectors at once, so that they share the work of crossing the lanes. */
#ifndef WH_KERNELS_REDUCE_H
#define WH_KERNELS_REDUCE_H

#include "simd/vec.h"

VEC_INLINE vec combine(bool sum, vec a, vec b) { return sum ? a + b : vec_max(a, b); }

/* Lane r gets the sum, or the maximum, of the lanes of x[r]. The order is the same for every r. */
VEC_INLINE vec reduce_four(bool sum, const vec x[4]) {
    vec low = combine(sum, vec_zip32(x[0], x[1], 0), vec_zip32(x[0], x[1], 1));
    vec high = combine(sum, vec_zip32(x[2], x[3], 0), vec_zip32(x[2], x[3], 1));
    vec all = combine(sum, vec_zip64(low, high, 0), vec_zip64(low, high, 1));
    UNROLLED_FOR (int bit = 4; bit < VEC_LANES; bit += bit)
        all = combine(sum, all, vec_swap(all, bit));
    return all;
}

#endif
