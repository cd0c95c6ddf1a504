/* Folding and finishing softmax states. A state is a row's shift, the sum of its weights
 * 2 ^ (scale_log2 * score - shift), and their sum of values. The shift is near the largest
 * exponent. A state that has seen no key is all zeros, with a shift of -infinity, and folding it in
 * changes at most the sign of a zero. */
#ifndef WH_CUDA_STATES_CUH
#define WH_CUDA_STATES_CUH

#include "cuda/kernels/warp.cuh"

struct alignas(8) totals {
    float shift = -INFINITY, sum = 0;
};

struct alignas(WH_CHUNK) quad {
    float x[WH_QUAD];
};

/* -infinity minus -infinity is NaN. */
DEVICE float finite_shift(float shift) { return shift == -INFINITY ? 0 : shift; }

/* The left side keeps its shift unless the right's is well above it, so it is seldom scaled. */
struct folding {
    float left_factor, right_factor;

    DEVICE totals join(totals left, totals right) {
        constexpr float SLACK = 8;
        bool rises = right.shift > left.shift + SLACK;
        float factor =
            exp2_of(rises ? left.shift - right.shift : right.shift - finite_shift(left.shift));
        left_factor = rises ? factor : 1, right_factor = rises ? 1 : factor;
        return {rises ? right.shift : left.shift, (*this)(left.sum, right.sum)};
    }

    DEVICE float operator()(float left, float right) const {
        return fmaf(right, right_factor, left * left_factor);
    }

    DEVICE quad operator()(quad left, const quad &right) const {
        UNROLLED_FOR (int i = 0; i < WH_QUAD; i++) left.x[i] = (*this)(left.x[i], right.x[i]);
        return left;
    }
};

/* Turns a row's whole state into its output, from an even column on. */
struct finishing {
    char *out;
    wh_type type;
    int columns;
    float inverse;

    /* Of the threads that share the row, the one with column 0 writes its log-sum-exp. */
    DEVICE finishing(const wh_attend_params &a, const wh_place &p, int column, totals t)
        : out(wh_row_in(&a.out, &p) + column * (a.out.type == WH_F32 ? 4 : 2)), type(a.out.type),
          columns(a.head.value_dim - column), inverse(t.sum == 0 ? 0 : 1 / t.sum) {
        if (column == 0 && a.lse)
            a.lse[wh_row_index(&a.plan, &p)] =
                t.sum == 0 ? -INFINITY : (t.shift + log2f(t.sum)) * (float)M_LN2;
    }

    /* Adding zero gives every zero the same sign. */
    DEVICE float divided(float x) const { return fmaf(x, inverse, 0); }

    /* Writes pairs of columns, STRIDE apart. pair(n, i) gives their values. */
    template <wh_type USUAL, int PAIRS, int STRIDE, typename Pair>
    DEVICE void write(Pair pair) const {
        if (type == USUAL && ((uintptr_t)out / 2 | columns) % 2 == 0) {
            UNROLLED_FOR (int n = 0; n < PAIRS; n++)
                if (n * STRIDE < columns)
                    *(uint32_t *)(out + 2 * n * STRIDE) =
                        pack<USUAL>(divided(pair(n, 0)), divided(pair(n, 1)));
            return;
        }
        ROLLED_FOR (int i = 0; i < 2; i++)
            UNROLLED_FOR (int n = 0; n < PAIRS; n++)
                if (n * STRIDE + i < columns)
                    store_element(type, out + i * element_bytes(type), n * STRIDE,
                                  divided(i ? pair(n, 1) : pair(n, 0)));
    }
};

#endif
