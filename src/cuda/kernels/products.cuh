/* A warp's 16 rows of Q K^T and of P V, by Hopper's products or by mma. */
#ifndef WH_CUDA_PRODUCTS_CUH
#define WH_CUDA_PRODUCTS_CUH

#include "cuda/kernels/group.cuh"
#include "cuda/kernels/tiles.cuh"

template <typename S> using score_tiles = float[S::STEP / 8][4];
template <typename S> using weight_tiles = uint32_t[S::STEP / 16][4];
typedef float panel_tiles[PANEL_COLUMNS / 8][4];

template <int TILES> DEVICE void set_to_zero(float (&tiles)[TILES][4]) {
    UNROLLED_FOR (int n = 0; n < TILES; n++)
        UNROLLED_FOR (int i = 0; i < 4; i++) tiles[n][i] = 0;
}

template <typename S> DEVICE void score(score_tiles<S> &scores, thread_place<S> own, char *keys) {
    if constexpr (S::HOPPER) {
        uint64_t q = descriptor_of(S::queries() + own.group_row() * PANEL_PITCH);
        uint64_t k = descriptor_of(keys);
        begin_products();
        group_product<S::TYPE, false>(scores, q, k);
        UNROLLED_FOR (int at = 2; at < S::KEY_WIDTH / CHUNK_COLUMNS; at += 2) {
            int within = at % PANEL_CHUNKS, before = at - within;
            group_product<S::TYPE, true>(scores, q + before * S::ROWS + within,
                                         k + before * S::STEP + within);
        }
        commit_products();
        await_products<0>(scores);
    } else {
        int lane = fresh_lane_number();
        set_to_zero(scores);
        char *queries = S::queries();
        ROLLED_FOR (int panel = 0; panel < S::KEY_WIDTH / PANEL_COLUMNS; panel++) {
            UNROLLED_FOR (int at = 0; at < PANEL_CHUNKS; at += 2) {
                uint32_t q[4], k[4];
                load_matrices(q, chunk_at<0>(queries, own.warp_row() + lane % 16, at + lane / 16));
                UNROLLED_FOR (int n = 0; n < S::STEP / 8; n += 2) {
                    load_matrices(
                        k, chunk_at<0>(keys, 8 * (n + lane / 16) + lane % 8, at + lane / 8 % 2));
                    mma<S::TYPE>(scores[n], q, k[0], k[1]);
                    mma<S::TYPE>(scores[n + 1], q, k[2], k[3]);
                }
            }
            queries += S::ROWS * PANEL_PITCH, keys += S::STEP * PANEL_PITCH;
        }
    }
}

/* Begins sums = weights times one panel of the values. */
template <typename S>
DEVICE void begin_panel(panel_tiles &sums, const weight_tiles<S> &weights, uint64_t panel) {
    begin_products();
    group_product_of<S::TYPE, false>(sums, weights[0], panel);
    UNROLLED_FOR (int k = 1; k < S::STEP / 16; k++)
        group_product_of<S::TYPE, true>(sums, weights[k], panel + 16 * k * PANEL_CHUNKS);
    commit_products();
}

/* Gives take(n, sums) each tile of the warp's columns of P V. */
template <typename S, typename Take>
DEVICE void weigh_values(const weight_tiles<S> &weights, thread_place<S> own, char *values,
                         Take take) {
    values += 2 * own.first_column() * S::STEP;
    if constexpr (S::HOPPER) {
        /* Where registers allow, a panel is taken while the next is multiplied. */
        constexpr int PANELS = S::COLUMNS / PANEL_COLUMNS, AHEAD = !S::QUANTIZED || PANELS <= 2;
        uint64_t v = descriptor_of(values);
        panel_tiles sums[1 + AHEAD];
        UNROLLED_FOR (int next = 0; next < PANELS + AHEAD; next++) {
            if (next < PANELS)
                begin_panel<S>(sums[next & AHEAD], weights, v + next * S::STEP * PANEL_CHUNKS);
            int panel = next - AHEAD;
            if (panel < 0) continue;
            if (next < PANELS) await_products<AHEAD>(sums[panel & AHEAD]);
            else await_products<0>(sums[panel & AHEAD]);
            UNROLLED_FOR (int n = 0; n < PANEL_CHUNKS; n++)
                take(panel * PANEL_CHUNKS + n, sums[panel & AHEAD][n]);
        }
    } else {
        int lane = fresh_lane_number();
        UNROLLED_FOR (int n = 0; n < S::COLUMNS / 8; n += 2) {
            if (S::LATENT && n % 8 == 0) warp_barrier(); /* or too many loads would go ahead */
            float sums[2][4] = {};
            UNROLLED_FOR (int k = 0; k < S::STEP / 16; k++) {
                uint32_t v[4];
                load_transposed(v, chunk_at<S::STEP>(values, 16 * k + lane % 16, n + lane / 16));
                mma<S::TYPE>(sums[0], weights[k], v[0], v[1]);
                mma<S::TYPE>(sums[1], weights[k], v[2], v[3]);
            }
            take(n, sums[0]), take(n + 1, sums[1]);
        }
    }
}

#endif
