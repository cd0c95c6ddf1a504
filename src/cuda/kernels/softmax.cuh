/* out = softmax(Q K^T) V for one warp's rows, a step of keys at a time.
 *
 * A lane holds, of each 16 x 8 tile of a product, rows group and group + 8 at columns 2 place and
 * 2 place + 1. A step that a row does not see changes none of its bits. */
#ifndef WH_CUDA_SOFTMAX_CUH
#define WH_CUDA_SOFTMAX_CUH

#include "cuda/kernels/states.cuh"
#include "cuda/kernels/steps.cuh"

template <typename S> struct warp_rows {
    static constexpr int M = S::ROW_TILES, KEY_TILES = S::STEP / 8, VALUE_TILES = S::COLUMNS / 8;
    typedef float score_tiles[M][KEY_TILES][4];

    float largest[M][2], sum[M][2]; /* within a segment, each lane sums only its own keys */
    float values[M][VALUE_TILES][4];

    static DEVICE int first_row() { return warp_number() / S::SPLIT * S::WARP_ROWS; }
    static DEVICE int first_column() { return warp_number() % S::SPLIT * S::COLUMNS; }
    static DEVICE int row_of(int m, int half) {
        return first_row() + 16 * m + 8 * half + lane_number() / 4;
    }
    static DEVICE int column_in(int tile) { return 8 * tile + lane_number() % 4 * 2; }

    DEVICE void clear() {
        UNROLLED_FOR (int m = 0; m < M; m++) {
            UNROLLED_FOR (int half = 0; half < 2; half++)
                largest[m][half] = -INFINITY, sum[m][half] = 0;
            UNROLLED_FOR (int n = 0; n < VALUE_TILES; n++)
                UNROLLED_FOR (int i = 0; i < 4; i++) values[m][n][i] = 0;
        }
    }

    /* scores = Q K^T */
    static DEVICE void score(score_tiles &scores, const char *queries, const char *keys) {
        int lane = lane_number();
        queries += (first_row() + lane % 16) * S::PITCH + lane / 16 * WH_CHUNK;
        keys += (lane / 16 * 8 + lane % 8) * S::PITCH + lane / 8 % 2 * WH_CHUNK;
        UNROLLED_FOR (int at = 0; at < 2 * S::KEY_WIDTH; at += 2 * WH_CHUNK) {
            uint32_t q[M][4], k[4];
            UNROLLED_FOR (int m = 0; m < M; m++)
                load_matrices(q[m], queries + 16 * m * S::PITCH + at);
            UNROLLED_FOR (int n = 0; n < KEY_TILES; n += 2) {
                load_matrices(k, keys + 8 * n * S::PITCH + at);
                UNROLLED_FOR (int m = 0; m < M; m++) {
                    mma<S::TYPE>(scores[m][n], q[m], k[0], k[1]);
                    mma<S::TYPE>(scores[m][n + 1], q[m], k[2], k[3]);
                }
            }
        }
    }

    /* Scores stay unscaled until the exponential. */
    static DEVICE void cap(score_tiles &scores, const wh_head &head) {
        float limit = head.softcap / head.scale, inverse = 1 / limit;
        UNROLLED_FOR (int m = 0; m < M; m++)
            UNROLLED_FOR (int n = 0; n < KEY_TILES; n++)
                UNROLLED_FOR (int i = 0; i < 4; i++)
                    scores[m][n][i] = tanhf(scores[m][n][i] * inverse) * limit;
    }

    /* spoilt may be NULL. */
    static DEVICE void hide(score_tiles &scores, const wh_block_row *rows, int start,
                            const bool *spoilt) {
        UNROLLED_FOR (int m = 0; m < M; m++) {
            UNROLLED_FOR (int i = 0; i < 4; i++) {
                wh_range seen = rows[row_of(m, i / 2)].keys;
                UNROLLED_FOR (int n = 0; n < KEY_TILES; n++) {
                    int key = column_in(n) + i % 2;
                    if (spoilt && spoilt[key]) scores[m][n][i] = NAN;
                    if (start + key < seen.begin || start + key >= seen.end)
                        scores[m][n][i] = -INFINITY;
                }
            }
        }
    }

    DEVICE void scale_row(int m, int half, float factor) {
        sum[m][half] *= factor;
        UNROLLED_FOR (int n = 0; n < VALUE_TILES; n++)
            UNROLLED_FOR (int i = 0; i < 2; i++) values[m][n][2 * half + i] *= factor;
    }

    /* Turns scores into weights, in place. */
    DEVICE void weigh(score_tiles &scores, float scale_log2) {
        UNROLLED_FOR (int m = 0; m < M; m++) {
            UNROLLED_FOR (int half = 0; half < 2; half++) {
                float before = largest[m][half], most = before;
                UNROLLED_FOR (int n = 0; n < KEY_TILES; n++)
                    most = fmaxf(most, fmaxf(scores[m][n][2 * half], scores[m][n][2 * half + 1]));
                most = fmaxf(most, exchange(most, 1));
                most = largest[m][half] = fmaxf(most, exchange(most, 2));
                float shift = shift_for(most);
                if (any_lane(most != before))
                    scale_row(m, half, exp2_of((before - shift) * scale_log2));
                UNROLLED_FOR (int n = 0; n < KEY_TILES; n++) {
                    UNROLLED_FOR (int i = 2 * half; i < 2 * half + 2; i++) {
                        scores[m][n][i] = exp2_of((scores[m][n][i] - shift) * scale_log2);
                        sum[m][half] += scores[m][n][i];
                    }
                }
            }
        }
    }

    /* values += weights V. Two tiles of scores lie in the lanes as one left-hand operand does. */
    DEVICE void add_values(const score_tiles &weights, const char *rows) {
        rows += lane_number() % 16 * S::PITCH + 2 * first_column() + lane_number() / 16 * WH_CHUNK;
        UNROLLED_FOR (int k = 0; k < KEY_TILES; k += 2) {
            uint32_t p[M][4], v[4];
            UNROLLED_FOR (int m = 0; m < M; m++) {
                UNROLLED_FOR (int i = 0; i < 4; i++) {
                    const float(&tile)[4] = weights[m][k + i / 2];
                    p[m][i] = pack<S::TYPE>(tile[i % 2 * 2], tile[i % 2 * 2 + 1]);
                }
            }
            UNROLLED_FOR (int n = 0; n < VALUE_TILES; n += 2) {
                load_transposed(v, rows + 8 * k * S::PITCH + n * WH_CHUNK);
                UNROLLED_FOR (int m = 0; m < M; m++) {
                    mma<S::TYPE>(values[m][n], p[m], v[0], v[1]);
                    mma<S::TYPE>(values[m][n + 1], p[m], v[2], v[3]);
                }
            }
        }
    }

    DEVICE void end_segment() {
        UNROLLED_FOR (int m = 0; m < M; m++)
            UNROLLED_FOR (int half = 0; half < 2; half++)
                UNROLLED_FOR (int bit = 1; bit < 4; bit *= 2)
                    sum[m][half] += exchange(sum[m][half], bit);
    }

    /* Writes the rows' states, or else folds those that lie there into them from the left. Each
     * thread has a maximum and a sum of its own in a state's head, so it reads only what it wrote.
     */
    template <bool WRITES> DEVICE void meet(const wh_head &head, float *states, int rows) {
        struct alignas(8) pair {
            float x, y;
        };
        constexpr int GUARDED = WH_ROTATED_BLOCK / 8; /* a state is padded to this many tiles */
        int own = warp_number() % S::SPLIT * 4 + lane_number() % 4;
        UNROLLED_FOR (int m = 0; m < M; m++) {
            UNROLLED_FOR (int half = 0; half < 2; half++) {
                if (row_of(m, half) >= rows) continue;
                float *state = states + row_of(m, half) * wh_state_floats(head.value_dim);
                pair *own_values =
                    (pair *)(state + WH_STATE_VALUES + first_column() + column_in(0));
                pair &totals = ((pair *)state)[own];
                if (WRITES) totals = {largest[m][half], sum[m][half]};
                pair left = WRITES ? pair{} : totals;
                folding fold(left.x, largest[m][half], head.scale_log2);
                if (!WRITES)
                    largest[m][half] = fold.largest, sum[m][half] = fold(left.y, sum[m][half]);
                UNROLLED_FOR (int n = 0; n < VALUE_TILES; n++) {
                    if (n % GUARDED == 0 && first_column() + 8 * n >= head.value_dim) break;
                    pair &there = own_values[4 * n];
                    float &x = values[m][n][2 * half], &y = values[m][n][2 * half + 1];
                    if (WRITES) there = {x, y};
                    else left = there, x = fold(left.x, x), y = fold(left.y, y);
                }
            }
        }
    }

    DEVICE void finish(const wh_attend_launch &a, const wh_block_row *rows, int count) const {
        int column = first_column() + column_in(0);
        UNROLLED_FOR (int m = 0; m < M; m++) {
            UNROLLED_FOR (int half = 0; half < 2; half++) {
                if (row_of(m, half) >= count) continue;
                finishing write(a, rows[row_of(m, half)], column, largest[m][half], sum[m][half]);
                UNROLLED_FOR (int n = 0; n < VALUE_TILES; n++)
                    write(8 * n, values[m][n][2 * half], values[m][n][2 * half + 1]);
            }
        }
    }
};

#endif
