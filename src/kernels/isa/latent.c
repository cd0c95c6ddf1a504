/* Turns part of a tile of keys, whose lanes are tokens, into a tile of values, whose lanes are
 * dimensions. MLA stores only the first. */
#include "kernels/isa/codes.h"
#include "kernels/isa/tiles.h"

enum { BLOCKS = VEC_BYTES / 16 }; /* a block of a key vector is 4 tokens */

typedef struct turning {
    const char *keys; /* at a vector of tokens */
    int key_step_bytes, last_key_step;
    char *values; /* at the first step of those tokens */
    int value_step_bytes;
} turning;

/* The last vector of columns may reach past the keys' width. What it repeats is never used. */
VEC_INLINE const char *key_step(turning t, int step) {
    return t.keys + wh_min(step, t.last_key_step) * t.key_step_bytes;
}

VEC_INLINE void turn_floats(wh_type type, turning t, int dim, char *to) {
    vec lanes[VEC_LANES];
    UNROLLED_FOR (int i = 0; i < VEC_LANES; i++)
        lanes[i] = load_elements(type, key_step(t, dim + i), VEC_LANES);
    vec_transpose(lanes);
    UNROLLED_FOR (int i = 0; i < VEC_LANES; i++) vec_store(to + i * t.value_step_bytes, lanes[i]);
}

/* Within each block, 4 dimensions of the tokens that make up one step of the values. For bf16 that
 * is the block's first (pair 0) or last two tokens. */
VEC_INLINE vec turn_blocks(wh_type type, turning t, int dim, int pair) {
    static const uint8_t bytes[] =
        EVERY_BLOCK(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    static const uint8_t halves[] =
        EVERY_BLOCK(0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15);
    if (type == WH_BF16)
        return vec_zip64(vec_shuffle_bytes(vec_load(key_step(t, dim / 2)), vec_load(halves)),
                         vec_shuffle_bytes(vec_load(key_step(t, dim / 2 + 1)), vec_load(halves)),
                         pair);
    vec codes = type == WH_INT8
                    ? vec_load(t.keys + dim / 4 * t.key_step_bytes)
                    : expand_int4(vec_load(t.keys + dim / 8 * t.key_step_bytes), dim / 4 % 2, 0);
    return vec_shuffle_bytes(codes, vec_load(bytes));
}

VEC_INLINE void turn_packed(wh_type type, turning t, unsigned dim, char *to) {
    int pairs = type == WH_BF16 ? 2 : 1;
    vec blocks[2][BLOCKS];
    UNROLLED_FOR (int b = 0; b < BLOCKS; b++)
        UNROLLED_FOR (int pair = 0; pair < pairs; pair++)
            blocks[pair][b] = turn_blocks(type, t, dim / VEC_LANES * VEC_LANES + 4 * b, pair);
    UNROLLED_FOR (int pair = 0; pair < pairs; pair++) {
        vec_transpose_blocks(blocks[pair]);
        UNROLLED_FOR (int b = 0; b < BLOCKS; b++)
            vec_store(to + (b * pairs + pair) * t.value_step_bytes, blocks[pair][b]);
    }
}

VEC_INLINE void turn(wh_type type, const wh_attend_job *job, const wh_tile *tile, int first,
                     int columns) {
    const wh_head *head = job->head;
    turning t = {packed_tile(&job->keys, tile->kv_head, tile->start), head->keys.step_bytes,
                 (head->head_dim - 1) / head->keys.pack, job->tile, head->values.step_bytes};
    int pack = head->values.pack;
    for (int token = 0, count = tile->count; token < count; token += VEC_LANES) {
        for (int column = 0; column < columns; column += VEC_LANES) {
            if (type == WH_F32 || type == WH_F16)
                turn_floats(type, t, first + column, t.values + 4 * column);
            else turn_packed(type, t, first + column, t.values + 4 * column);
        }
        t.keys += type == WH_F16 ? VEC_BYTES / 2 : VEC_BYTES;
        t.values += VEC_LANES / pack * t.value_step_bytes;
    }
}

void KERNEL(values_from_keys)(const wh_attend_job *job, const wh_tile *tile, int first,
                              int columns) {
    switch (job->head->keys.type) {
    case WH_BF16: turn(WH_BF16, job, tile, first, columns); break;
    case WH_INT8: turn(WH_INT8, job, tile, first, columns); break;
    case WH_INT4: turn(WH_INT4, job, tile, first, columns); break;
    case WH_F16: turn(WH_F16, job, tile, first, columns); break;
    default: turn(WH_F32, job, tile, first, columns); break;
    }
}
