/* Folding and finishing softmax states (kernels/job.h). One that has seen no key is all zeros, with
 * a maximum of -infinity. Both kernels fold with these, so it does not matter which does. */
#ifndef WH_CUDA_STATES_CUH
#define WH_CUDA_STATES_CUH

#include "cuda/kernels/elements.cuh"

/* -infinity minus -infinity is NaN. */
DEVICE float shift_for(float largest) { return largest == -INFINITY ? 0 : largest; }

/* The side with the lower maximum is scaled down to the other's. */
struct folding {
    float largest, factor;
    bool rises;

    DEVICE folding(float left_max, float right_max, float scale_log2)
        : largest(fmaxf(left_max, right_max)),
          factor(exp2_of((fminf(left_max, right_max) - shift_for(largest)) * scale_log2)),
          rises(right_max > left_max) {}

    DEVICE float operator()(float left, float right) const {
        return fmaf(rises ? left : right, factor, rises ? right : left);
    }
};

DEVICE wh_block_row describe_row(const wh_attend_launch &a, const wh_block *block, int row) {
    wh_place p = wh_place_of(&a.plan, block, row);
    return {wh_row_in(&a.q, &p), wh_row_in(&a.out, &p),
            a.lse ? a.lse + wh_row_index(&a.plan, &p) : nullptr,
            wh_keys_seen(&a.plan, p.member, p.query, p.query)};
}

DEVICE void finish(const wh_attend_launch &a, const wh_block_row &row, int column, float largest,
                   float sum, float value) {
    store_element(a.out.type, row.out, column, sum == 0 ? 0 : value / sum);
    if (column == 0 && row.lse)
        *row.lse = sum == 0 ? -INFINITY : fmaf(largest, a.head.scale, logf(sum));
}

#endif
