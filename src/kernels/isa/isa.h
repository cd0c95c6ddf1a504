/* The kernels' entry points, named for the instruction set being compiled. kernels.h has their
 * contracts. */
#ifndef WH_KERNELS_ISA_H
#define WH_KERNELS_ISA_H

#include "kernels/kernels.h"
#include WH_ISA_HEADER

#define KERNEL_NAME(name, isa) wh_##name##_##isa
#define KERNEL_OF(name, isa) KERNEL_NAME(name, isa)
#define KERNEL(name) KERNEL_OF(name, WH_ISA)

extern const wh_kernels KERNEL(kernels);
extern const wh_logit_kernels KERNEL(logit_kernels);

/* The functions of wh_kernels that every instruction set has. */
// clang-format off
#define EACH_KERNEL(X)                                                                             \
    X(convert) X(pack_columns) X(pack_depths) X(multiply) X(prefetch_output) X(quantize_weights)   \
    X(dequantize_weights) X(quantize_inputs) X(attend) X(fold) X(finish) X(begin_band)             \
    X(band_tile) X(end_band) X(add) X(normalize) X(activate) X(rope) X(only_multiply)              \
    X(only_read) X(summarize_mask) X(make_sketch) X(begin_scan) X(is_flat) X(make_scan_tables)  \
    X(scan) X(pack_strips) X(quantize_strips) X(read_strips) X(quantize_strip_inputs)              \
    X(multiply_strips) X(softcap) X(load_key) X(load_value) X(unpack_keys) X(unpack_values)        \
    X(drop) X(scale_weights) X(sum_weights) X(add_to_mask) X(gather_keys) X(gather_values)       \
    X(finish_job)
// clang-format on
#define DECLARE_KERNEL(name) __typeof__(*KERNEL(kernels).name) KERNEL(name);
EACH_KERNEL(DECLARE_KERNEL)
DECLARE_KERNEL(round_operand)

/* A job's keys within one segment. */
typedef struct wh_segment {
    int start;       /* the segment's fixed position */
    int begin, end;  /* begin is a tile's first key */
    unsigned hidden; /* a bit for each tile that masks or gaps hide from every row */
} wh_segment;

/* In a set of a segment's tiles, the one that holds this key. */
static inline unsigned tile_bit(int key) {
    return 1U << (unsigned)key / WH_TILE % WH_SEGMENT_TILES;
}

/* The keys from the first of a set of tiles to the last, counted from the segment's start. */
static inline wh_range span_of(unsigned tiles) {
    if (!tiles) return (wh_range){0};
    return (wh_range){__builtin_ctz(tiles) * WH_TILE, (32 - __builtin_clz(tiles)) * WH_TILE};
}

/* One tile of a segment, and the run of rows that holds all those that see any of it. */
typedef struct wh_tile {
    int start, count; /* keys */
    int first_row, rows;
    int kv_head; /* from the job's first */
} wh_tile;

/* The panel of a tile that is not stored as one. It helps to prefetch the product's scattered
 * rows, and makes one byte range of them if it can. */
const char *KERNEL(make_panel)(const wh_attend_job *job, bool values, const wh_tile *tile,
                               wh_product *product);

/* The same for a tile of job->picked. */
const char *KERNEL(pick_panel)(const wh_attend_job *job, bool values, const wh_tile *tile);

/* Puts a latent tile's values, from column `first` on, in job->tile. */
void KERNEL(values_from_keys)(const wh_attend_job *job, const wh_tile *tile, int first,
                              int columns);

/* convert, where one of the types is fp8. */
void KERNEL(convert_fp8)(void *to, wh_type to_type, const void *from, wh_type from_type,
                         size_t count);
/* Some depths of a page's tile of fp8 keys, from a multiple of 4 on, or its first tokens' values,
 * put where a panel of bf16 has them. Each prefetches half as many bytes as it reads. */
void KERNEL(widen_keys)(const wh_panel *panel, const char *keys, wh_range depths, char *to,
                        const char *prefetch);
void KERNEL(widen_values)(const wh_panel *panel, const char *values, int tokens, char *to,
                          const char *prefetch);

/* pack_columns or pack_depths, for a panel with a scale for each token. */
void KERNEL(quantize_tile)(const wh_packing *packing, bool are_keys);
/* Fills the job's queries, query_quants and params, for quantised keys. */
void KERNEL(quantize_queries)(const wh_attend_job *job);
/* Subtracts an anchor from x, which is the key for this slot of the packing's tile, and makes that
 * anchor if it is new. *used has a bit for each that the earlier keys have, and is updated. */
wh_anchor_id KERNEL(subtract_anchor)(const wh_packing *packing, int slot, unsigned *used, float *x);
/* multiply, for a tile of quantised keys and their anchors. */
void KERNEL(score_quants)(const wh_attend_job *job, const wh_tile *tile, wh_product *product);
/* Starts, or adds to, the states' values with the part of a quantised latent tile's anchors.
 * Returns whether the values have been started, which zero anchors do not do. */
bool KERNEL(add_anchors)(const wh_attend_job *job, const wh_tile *tile, bool accumulate,
                         float *states);

/* For a block-scaled format: pack_columns or pack_depths, quantize_queries, and multiply for the
 * keys and for the values. */
void KERNEL(pack_blocks)(const wh_packing *packing, bool are_keys);
void KERNEL(quantize_query_blocks)(const wh_attend_job *job);
void KERNEL(score_blocks)(const wh_attend_job *job, const wh_tile *tile, const wh_product *whole);
void KERNEL(add_blocks)(const wh_product *whole);

/* Applies the softcap to scores begin to end - 1, and to the rest of their vectors. */
void KERNEL(cap)(const wh_head *head, float *scores, int begin, int end);
/* Applies ALiBi and the mask to a row's keys begin to end - 1. scores[0] is for key
 * `start`. The scores of other keys are left meaningless. */
void KERNEL(bias)(const wh_head *head, const wh_row *row, float *scores, int start, int begin,
                  int end);
/* Whether the row's mask hides all of keys begin to end - 1, which lie in one tile. */
bool KERNEL(hides)(const wh_head *head, const wh_row *row, int begin, int end);
/* Narrows each row past the whole tiles that its mask hides, and sets the job's begin and end. */
void KERNEL(find_keys)(wh_attend_job *job);

/* Turns each row's scores into weights of the operand type, in place, and sets its state's maximum
 * and sum. A key that the row does not see gets weight 0. */
void KERNEL(softmax)(const wh_attend_job *job, wh_segment s, float *states);

VEC_INLINE void prefetch_bytes(const char *from, int bytes) {
    for (int at = 0; at < bytes; at += WH_LINE) __builtin_prefetch(from + at);
}

#endif
