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

/* Turns a row's whole state into its output, from an even column on. */
struct finishing {
    char *out;
    wh_type type;
    int columns;
    float sum, inverse;

    /* Of the threads that share the row, the one with column 0 writes its log-sum-exp. */
    DEVICE finishing(const wh_attend_launch &a, const wh_block_row &row, int column, float largest,
                     float row_sum)
        : out(row.out + column * (a.out.type == WH_F32 ? 4 : 2)), type(a.out.type),
          columns(a.head.value_dim - column), sum(row_sum), inverse(1 / row_sum) {
        if (column == 0 && row.lse)
            *row.lse = sum == 0 ? -INFINITY : fmaf(largest, a.head.scale, logf(sum));
    }

    /* Writes the columns at an even offset and the next, as far as they exist. */
    DEVICE void operator()(int offset, float x, float y) const {
        x = sum == 0 ? 0 : x * inverse, y = sum == 0 ? 0 : y * inverse;
        if (type != WH_F32 && (uintptr_t)out % 4 == 0 && offset + 1 < columns) {
            *(uint32_t *)(out + 2 * offset) =
                type == WH_BF16 ? pack<WH_BF16>(x, y) : pack<WH_F16>(x, y);
            return;
        }
        ROLLED_FOR (int i = offset; i < offset + 2 && i < columns; i++, x = y)
            store_element(type, out, i, x);
    }
};

#endif
