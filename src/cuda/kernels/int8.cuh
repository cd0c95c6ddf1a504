/* Decodes int8 rows, as anchor + H (scale * quants), with H on the tensor cores. A warp copies the
 * quants of a patch, which is 16 rows of one panel, into the patch itself, and decodes them there.
 */
#ifndef WH_CUDA_INT8_CUH
#define WH_CUDA_INT8_CUH

#include "cuda/kernels/tiles.cuh"

enum { PATCH_ROWS = 16, PATCH_BLOCKS = PANEL_COLUMNS / WH_ROTATED_BLOCK };

struct alignas(8) eight_quants {
    uint32_t low, high;
};

struct quantized_patch {
    eight_quants quants[PATCH_BLOCKS][PATCH_ROWS][4];
    float scales[PATCH_ROWS];
    chunk anchor[PANEL_CHUNKS];
};

/* The rows are a tile's from `slot` on, and the columns theirs from `first` on. */
DEVICE void copy_patch(quantized_patch *to, const wh_panel &panel, const char *tile, int slot,
                       int first, int width) {
    int lane = fresh_lane_number(), column = first + lane % 4 * WH_CHUNK;
    UNROLLED_FOR (int row = lane / 4, half = 0; half < 2; half++, row += 8)
        copy_async((char *)&to->quants[lane % 4 / 2][row][lane % 2 * 2],
                   tile + ((slot + row) * width + column), column < width);
    constexpr int SCALE_CHUNKS = sizeof to->scales / WH_CHUNK;
    column = first + (lane - SCALE_CHUNKS) * CHUNK_COLUMNS;
    int from = lane < SCALE_CHUNKS
                   ? panel.scales_offset + slot * (int)sizeof(float) + lane * WH_CHUNK
                   : panel.anchor_offset + 2 * column;
    if (lane < SCALE_CHUNKS + PANEL_CHUNKS)
        copy_async((char *)to->scales + lane * WH_CHUNK, tile + from,
                   lane < SCALE_CHUNKS || (panel.anchor_offset && column < width));
}

/* H[out][in] for in = first to first + 3, as bytes of 1 and -1. Bit 1 of `out` is 0. */
DEVICE uint32_t signs(unsigned out, unsigned first) {
    return 0x01010101 ^ (out & 1 ? 0xfe00fe00 : 0) ^ (count_bits(out & first) % 2 ? 0xfefefefe : 0);
}

/* H's rows and columns are in such an order that a lane gives 8 neighbouring quants of each of its
 * two rows, and gets the same 8 columns back. Half a block is a whole one that ends in zeros. */
template <wh_type TYPE> struct patch_decoder {
    unsigned lane = fresh_lane_number(), row = lane / 4, place = lane % 4;
    uint32_t h = signs(row / 2 * 8 + row % 2, 8 * place);

    DEVICE void decode_block(chunk (&rows)[2], const eight_quants (&quants)[2],
                             const float (&scales)[2], const chunk &anchor) const {
        UNROLLED_FOR (int pair = 0; pair < 4; pair++) {
            int32_t sums[4] = {};
            /* H is a product of such factors, for the bits of its row and its column. */
            uint32_t low = h ^ (pair & 1 ? 0xfefe0000 : 0),
                     high = low ^ (pair & 2 ? 0xfefefefe : 0);
            mma_int8(sums, {quants[0].low, quants[1].low, quants[0].high, quants[1].high}, low,
                     high);
            float even = widen<WH_BF16>(anchor.words[pair]),
                  odd = widen<WH_BF16>(anchor.words[pair] >> 16);
            UNROLLED_FOR (int half = 0; half < 2; half++)
                rows[half].words[pair] = pack<TYPE>(fmaf(sums[2 * half], scales[half], even),
                                                    fmaf(sums[2 * half + 1], scales[half], odd));
        }
    }

    /* `columns` are left from the patch's first on. Rows outside `seen` become just the anchor. */
    DEVICE void operator()(quantized_patch *patch, int columns, wh_range seen) const {
        float scales[2];
        eight_quants quants[PATCH_BLOCKS][2];
        chunk anchors[PATCH_BLOCKS];
        UNROLLED_FOR (int half = 0, r = row; half < 2; half++, r += 8) {
            scales[half] = r >= seen.begin && r < seen.end ? patch->scales[r] : 0;
            UNROLLED_FOR (int b = 0; b < PATCH_BLOCKS; b++)
                quants[b][half] = patch->quants[b][r][place];
        }
        UNROLLED_FOR (int b = 0; b < PATCH_BLOCKS; b++) anchors[b] = patch->anchor[4 * b + place];
        warp_barrier();
        ROLLED_FOR (int b = 0; b < PATCH_BLOCKS; b++) {
            float factor = rotation_scale((b + 1) * WH_ROTATED_BLOCK <= columns);
            chunk decoded[2];
            decode_block(decoded, quants[0], {scales[0] * factor, scales[1] * factor}, anchors[0]);
            quants[0][0] = quants[1][0], quants[0][1] = quants[1][1], anchors[0] = anchors[1];
            UNROLLED_FOR (int half = 0; half < 2; half++)
                *(chunk *)chunk_at<0>((char *)patch, row + 8 * half, 4 * b + place) = decoded[half];
        }
    }
};

#endif
