/* out = softmax(Q K^T) V for one warp's rows, a step of keys at a time. */
#ifndef WH_CUDA_SOFTMAX_CUH
#define WH_CUDA_SOFTMAX_CUH

#include "cuda/kernels/products.cuh"
#include "cuda/kernels/states.cuh"

/* Scores stay unscaled until the exponential. */
template <typename S> DEVICE void cap(score_tiles<S> &scores, const wh_head &head) {
    float limit = head.softcap / head.scale, inverse = 1 / limit;
    UNROLLED_FOR (int n = 0; n < S::STEP / 8; n++)
        UNROLLED_FOR (int i = 0; i < 4; i++) scores[n][i] = tanhf(scores[n][i] * inverse) * limit;
}

template <typename S>
DEVICE void hide(score_tiles<S> &scores, const wh_range (&seen)[2], int start) {
    UNROLLED_FOR (int i = 0; i < 4; i++) {
        int first = start + thread_place<S>::pair() + i % 2;
        int begin = seen[i / 2].begin - first, end = seen[i / 2].end - first;
        UNROLLED_FOR (int n = 0; n < S::STEP / 8; n++)
            if (8 * n < begin || 8 * n >= end) scores[n][i] = -INFINITY;
    }
}

/* One step's softmax. Two tiles of scores lie in the lanes as one left-hand operand does. */
template <typename S> struct step_weights {
    weight_tiles<S> tiles;
    totals of_row[2];

    /* A scaled maximum that is this large is rounded so coarsely that its own weight would be far
     * from 1, so its row's scores are first brought down. */
    static DEVICE void level(score_tiles<S> &scores, const float (&largest)[2],
                             float (&shifts)[2]) {
        constexpr float COARSE = 256;
        if (!any_lane(fmaxf(fabsf(shifts[0]), fabsf(shifts[1])) > COARSE)) return;
        UNROLLED_FOR (int half = 0; half < 2; half++) {
            if (fabsf(shifts[half]) <= COARSE) continue;
            UNROLLED_FOR (int n = 0; n < S::STEP / 8; n++)
                UNROLLED_FOR (int i = 0; i < 2; i++) scores[n][2 * half + i] -= largest[half];
            shifts[half] = 0;
        }
    }

    DEVICE step_weights(score_tiles<S> &scores, float scale_log2) {
        float parts[4], largest[2], shifts[2];
        UNROLLED_FOR (int n = 0; n < S::STEP / 8; n++)
            UNROLLED_FOR (int i = 0; i < 4; i++)
                parts[i] = n ? fmaxf(parts[i], scores[n][i]) : scores[n][i];
        UNROLLED_FOR (int half = 0; half < 2; half++)
            largest[half] = fmaxf(parts[2 * half], parts[2 * half + 1]);
        UNROLLED_FOR (int bit = 1; bit < 4; bit *= 2)
            UNROLLED_FOR (float &x : largest) x = fmaxf(x, exchange(x, bit));
        UNROLLED_FOR (int half = 0; half < 2; half++) {
            of_row[half].shift = largest[half] * scale_log2;
            shifts[half] = finite_shift(of_row[half].shift);
        }
        level(scores, largest, shifts);
        UNROLLED_FOR (int n = 0; n < S::STEP / 8; n++) {
            UNROLLED_FOR (int half = 0; half < 2; half++) {
                float x = exp2_of(fmaf(scores[n][2 * half], scale_log2, -shifts[half]));
                float y = exp2_of(fmaf(scores[n][2 * half + 1], scale_log2, -shifts[half]));
                of_row[half].sum += x + y;
                tiles[n / 2][n % 2 * 2 + half] = pack<S::TYPE>(x, y);
            }
        }
        UNROLLED_FOR (int bit = 1; bit < 4; bit *= 2)
            UNROLLED_FOR (totals &row : of_row) row.sum += exchange(row.sum, bit);
    }
};

/* A lane's part of two rows' states. */
template <typename S> struct row_states {
    static constexpr int TILES = S::COLUMNS / 8;

    totals of_row[2];
    float values[TILES][4];

    /* Folds in a step: its weights, times its values. Scaling by 1 would change nothing. */
    DEVICE void add(const step_weights<S> &step, thread_place<S> own, char *rows) {
        folding fold[2];
        UNROLLED_FOR (int half = 0; half < 2; half++)
            of_row[half] = fold[half].join(of_row[half], step.of_row[half]);
        if (any_lane(fold[0].left_factor != 1 || fold[1].left_factor != 1))
            UNROLLED_FOR (int n = 0; n < TILES; n++)
                UNROLLED_FOR (int i = 0; i < 4; i++) values[n][i] *= fold[i / 2].left_factor;
        weigh_values<S>(step.tiles, own, rows, [&](int n, const float(&sums)[4]) {
            UNROLLED_FOR (int i = 0; i < 4; i++)
                values[n][i] = fmaf(sums[i], fold[i / 2].right_factor, values[n][i]);
        });
    }

    /* A carry is the thread's own, and its quads lie between those of the other threads. */
    DEVICE void save(quad *carry) const {
        carry[0] = {of_row[0].shift, of_row[0].sum, of_row[1].shift, of_row[1].sum};
        UNROLLED_FOR (int n = 0; n < TILES; n++)
            carry[(n + 1) * S::MULTIPLIERS] = {values[n][0], values[n][1], values[n][2],
                                               values[n][3]};
    }

    DEVICE void follow(const quad *carry) {
        folding fold[2];
        quad left = carry[0];
        UNROLLED_FOR (int half = 0; half < 2; half++)
            of_row[half] = fold[half].join({left.x[2 * half], left.x[2 * half + 1]}, of_row[half]);
        UNROLLED_FOR (int n = 0; n < TILES; n++) {
            if (TILES > 16 && n % 4 == 0)
                warp_barrier(); /* all at once would not fit in registers */
            left = carry[(n + 1) * S::MULTIPLIERS];
            UNROLLED_FOR (int i = 0; i < 4; i++)
                values[n][i] = fold[i / 2](left.x[i], values[n][i]);
        }
    }

    DEVICE void store(int half, float *state, thread_place<S> own, int value_dim) const {
        if (own.first_column() + own.pair() == 0) *(totals *)state = of_row[half];
        quad *quads = (quad *)(state + WH_STATE_HEAD + own.first_column() + 2 * own.pair());
        UNROLLED_FOR (int n = 0; n < TILES; n += 2)
            if (8 * n < value_dim - own.first_column())
                quads[2 * n] = {values[n][2 * half], values[n][2 * half + 1],
                                values[n + 1][2 * half], values[n + 1][2 * half + 1]};
    }

    DEVICE void finish(int half, const wh_attend_params &a, const wh_place &p, int column) const {
        finishing(a, p, column, of_row[half]).write<S::TYPE, TILES, 8>([&](int n, int i) {
            return values[n][2 * half + i];
        });
    }
};

#endif
