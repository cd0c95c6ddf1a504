/* Converting rows, and packing them into panels. */
#include "kernels/isa/elements.h"

VEC_INLINE void convert(char *to, wh_type to_type, const char *from, wh_type from_type,
                        int64_t count) {
    int to_bytes = wh_type_bytes(to_type), from_bytes = wh_type_bytes(from_type);
    for (int64_t i = 0; i < count; i += VEC_LANES) {
        vec x = load_elements(from_type, from + i * from_bytes, count - i);
        store_elements(to_type, to + i * to_bytes, x, count - i);
    }
}

void KERNEL(convert)(void *to, wh_type to_type, const void *from, wh_type from_type, size_t count) {
    if (to_type == from_type) memcpy(to, from, count * wh_type_bytes(to_type));
    else convert(to, to_type, from, from_type, (int64_t)count);
}

/* Up to `count` elements of a row, as the lanes of a panel of to_type. */
VEC_INLINE vec load_lanes(wh_type to_type, wh_type from_type, const char *from, int count) {
    if (to_type != WH_BF16) return load_elements(from_type, from, count);
    if (from_type == WH_BF16)
        return count < 2 * VEC_LANES ? vec_load_bytes(from, 2 * count) : vec_load(from);
    uint16_t pairs[2 * VEC_LANES] = {0};
    convert((char *)pairs, WH_BF16, from, from_type, wh_min(count, 2 * VEC_LANES));
    return vec_load(pairs);
}

/* Packs the vector of columns that starts at `column`; its lanes begin to end - 1 are new. */
VEC_INLINE void pack_column_vector(wh_packing p, wh_type to_type, wh_type from_type, int column,
                                   int begin, int end) {
    int pack = to_type == WH_BF16 ? 2 : 1, step_bytes = p.panel->step_bytes;
    wh_type lane = lane_type(to_type);
    char *to = p.to + column * wh_type_bytes(lane);
    const char *rows = p.from + (column + begin - p.first) * p.from_stride;
    for (int depth = 0; depth < p.width; depth += pack * VEC_LANES) {
        const char *from = rows + depth * wh_type_bytes(from_type);
        vec lanes[VEC_LANES];
        UNROLLED_FOR (int i = 0; i < VEC_LANES; i++) {
            lanes[i] = vec_splat(0);
            if (i < begin || i >= end) continue;
            lanes[i] = load_lanes(to_type, from_type, from, p.width - depth);
            if (p.ahead) __builtin_prefetch(from + p.ahead, 0, 2);
            from += p.from_stride;
        }
        vec_transpose(lanes);
        UNROLLED_FOR (int i = 0; i < VEC_LANES; i++) {
            if (depth + i * pack >= p.width) continue;
            if (end - begin < VEC_LANES && p.preserve)
                lanes[i] =
                    vec_select(vec_lanes(begin, end), lanes[i], load_elements(lane, to, VEC_LANES));
            store_elements(lane, to, lanes[i], VEC_LANES);
            to += step_bytes;
        }
    }
}

VEC_INLINE void pack_columns(wh_packing p, wh_type to_type, wh_type from_type) {
    int last = p.first + p.count;
    for (int column = p.first - p.first % VEC_LANES; column < last; column += VEC_LANES) {
        int begin = (int)wh_max(p.first - column, 0), end = (int)wh_min(last - column, VEC_LANES);
        if (end - begin == VEC_LANES)
            pack_column_vector(p, to_type, from_type, column, 0, VEC_LANES);
        else pack_column_vector(p, to_type, from_type, column, begin, end);
    }
}

/* A vector of the row that becomes `depth`, as bf16 in the lanes' low halves. */
VEC_INLINE uvec load_bf16_depth(wh_packing p, wh_type from_type, int depth, int column) {
    const char *from =
        p.from + (depth - p.first) * p.from_stride + column * wh_type_bytes(from_type);
    if (p.ahead) __builtin_prefetch(from + p.ahead, 0, 2);
    vec x = load_elements(from_type, from, p.width - column);
    return from_type == WH_BF16 ? (uvec)x >> 16 : bf16_bits(x);
}

VEC_INLINE void pack_bf16_depths(wh_packing p, wh_type from_type) {
    int last = p.first + p.count, step_bytes = p.panel->step_bytes;
    for (int depth = p.first - p.first % 2; depth < last; depth += 2) {
        char *to = p.to + (int64_t)depth / 2 * step_bytes;
        bool has_even = depth >= p.first, has_odd = depth + 1 < last;
        for (int column = 0; column < p.width; column += VEC_LANES, to += VEC_BYTES) {
            uvec old = p.preserve && !(has_even && has_odd) ? (uvec)vec_load(to) : (uvec){0};
            uvec even = has_even ? load_bf16_depth(p, from_type, depth, column) : old & 0xffff;
            uvec odd = has_odd ? load_bf16_depth(p, from_type, depth + 1, column) : old >> 16;
            vec_store(to, (vec)(even | odd << 16));
        }
    }
}

VEC_INLINE void pack_depths(wh_packing p, wh_type to_type, wh_type from_type) {
    if (to_type == WH_BF16) {
        pack_bf16_depths(p, from_type);
        return;
    }
    for (int64_t row = 0, step_bytes = p.panel->step_bytes; row < p.count; row++) {
        char *to = p.to + (p.first + row) * step_bytes;
        for (int column = 0; column < p.width; column += VEC_LANES) {
            const char *from = p.from + row * p.from_stride + column * wh_type_bytes(from_type);
            if (p.ahead) __builtin_prefetch(from + p.ahead, 0, 2);
            vec x = load_elements(from_type, from, p.width - column);
            store_elements(to_type, to + column * wh_type_bytes(to_type), x, VEC_LANES);
        }
    }
}

/* Rows that keep their type are packed on every attention call, so each gets a loop of its own. */
#define FOR_TYPES(pack, p)                                                                         \
    do {                                                                                           \
        wh_type to = (p)->panel->type, from = (p)->from_type;                                      \
        if (to != from) pack(*(p), to, from);                                                      \
        else if (to == WH_BF16) pack(*(p), WH_BF16, WH_BF16);                                      \
        else if (to == WH_F16) pack(*(p), WH_F16, WH_F16);                                         \
        else pack(*(p), WH_F32, WH_F32);                                                           \
    } while (0)

void KERNEL(pack_columns)(const wh_packing *packing) { FOR_TYPES(pack_columns, packing); }
void KERNEL(pack_depths)(const wh_packing *packing) { FOR_TYPES(pack_depths, packing); }
