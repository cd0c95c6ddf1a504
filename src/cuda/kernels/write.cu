/* Stores new tokens in pages. A block of threads takes one head of one page, and a warp a token. */
#include "cuda/kernels/warp.cuh"

namespace {

struct source_row {
    const char *data;
    wh_type type;
    int width;

    DEVICE float operator[](int i) const { return i < width ? load_element(type, data, i) : 0; }
};

/* The first key's outliers, by the rule of kernels/isa/quantize.c. */
DEVICE void choose_anchor(source_row key, uint16_t *anchor) {
    for (int i = thread_number(); i < wh_padded_width(key.width); i += WH_THREADS) {
        float x = key[i];
        int far_smaller = 0;
        for (int j = 0; j < key.width; j++)
            far_smaller += WH_OUTLIER_MEDIANS * fabsf(key[j]) < fabsf(x);
        uint16_t bits = pack<WH_BF16>(x, 0);
        bool is_outlier = 2 * far_smaller > key.width || key.width <= 2;
        anchor[i] = is_outlier && (bits & 0x7f80) != 0x7f80 ? bits : 0;
    }
}

/* The lane's element of H (row - anchor), in the block at `first`. */
DEVICE float rotated(source_row row, const uint16_t *anchor, int first) {
    static_assert(int{WH_ROTATED_BLOCK} == WH_WARP, "a lane takes one element of a block");
    int i = first + lane_number(), width = wh_padded_width(row.width);
    bool whole = first + WH_ROTATED_BLOCK <= width;
    float x = row[i] - (anchor && i < width ? widen<WH_BF16>(anchor[i]) : 0);
    x *= rotation_scale(whole);
    for (int bit = 1; bit < (whole ? WH_ROTATED_BLOCK : WH_ROTATED_BLOCK / 2); bit *= 2)
        x = (i & bit ? -x : x) + exchange(x, bit);
    return x;
}

/* A row that is not finite gets a scale of NaN, so that it spoils just the outputs that see it. */
DEVICE void quantize(source_row row, const uint16_t *anchor, int8_t *quants, float *scale) {
    int width = wh_padded_width(row.width);
    float largest = 1e-30f;
    for (int first = 0; first < width; first += WH_ROTATED_BLOCK) {
        float size = fabsf(rotated(row, anchor, first));
        largest = size < INFINITY ? fmaxf(largest, size) : INFINITY;
    }
    for (int bit = 1; bit < WH_WARP; bit *= 2) largest = fmaxf(largest, exchange(largest, bit));
    float inverse = 127 / largest;
    for (int first = 0; first < width; first += WH_ROTATED_BLOCK) {
        float quant = rintf(rotated(row, anchor, first) * inverse);
        if (first + (int)lane_number() < width)
            quants[first + lane_number()] = inverse > 0 ? (int)quant : 0;
    }
    if (lane_number() == 0) *scale = inverse > 0 ? largest / 127 : NAN;
}

DEVICE void write_side(const wh_page_write &w, const wh_view &view, const char *from, int width,
                       const wh_panel &panel, char *tile) {
    uint16_t *anchor = panel.anchor_offset ? (uint16_t *)(tile + panel.anchor_offset) : nullptr;
    if (anchor && w.first == 0) {
        choose_anchor({from, view.type, width}, anchor);
        barrier();
    }
    for (int token = warp_number(); token < w.count; token += WH_WARPS) {
        source_row row = {from + token * view.token_stride, view.type, width};
        int slot = w.first + token;
        char *to = tile + slot * wh_stored_row_bytes(&panel, width);
        if (panel.integer)
            quantize(row, anchor, (int8_t *)to, (float *)(tile + panel.scales_offset) + slot);
        else
            for (int i = lane_number(); i < width; i += WH_WARP)
                store_element(panel.type, to, i, row[i]);
    }
}

KERNEL(WH_THREADS) write_tokens(ARGUMENT(wh_write_params) a) {
    const wh_kv_shape &shape = a.layout.shape;
    const wh_page_write *writes = (const wh_page_write *)open_lists(a.lists);
    await_earlier_kernels();
    for (int64_t i = block_number(); i < a.write_count * shape.kv_heads; i += block_count()) {
        wh_page_write w = writes[i / shape.kv_heads];
        int64_t head = i % shape.kv_heads;
        write_side(w, a.k, w.k + head * a.k.head_stride, shape.head_dim, a.layout.keys,
                   w.keys + head * a.head_stride);
        if (!shape.latent)
            write_side(w, a.v, w.v + head * a.v.head_stride, shape.value_dim, a.layout.values,
                       w.values + head * a.head_stride);
    }
}

} // namespace

const void *const wh_write_kernel = (const void *)write_tokens;
