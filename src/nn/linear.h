/* y = W x + b, with W packed like a run of key tiles so that attention's micro-kernel serves it.
 * A row's result does not depend on the other rows or on the thread count. */
#ifndef WH_NN_LINEAR_H
#define WH_NN_LINEAR_H

#include "base/memory.h"
#include "formats/grouped.h"
#include "kernels/rows.h"
#include "writehead/layer.h"

typedef struct wh_linear wh_linear;

/* Memory for weights, which is freed all at once. Small matrices that lie together in it get huge
 * pages, which they could not get alone. A zeroed struct is an empty arena. */
typedef struct wh_arena {
    struct wh_region *last;
    wh_linear *last_matrix;
    /* Its matrices' quantised weights, and what all their weights take without the padding of
     * tiles. */
    double quantized_weights, quantized_bits, weight_bytes;
} wh_arena;

/* Zeroed memory, aligned to WH_LINE. NULL, with the message set, on failure. */
WH_PRIVATE_API void *wh_arena_take(wh_arena *arena, size_t bytes, const char *what);
WH_PRIVATE_API void wh_arena_free(wh_arena *arena);

/* An f32 copy of data[count], or NULL if data is. */
WH_PRIVATE_API wh_status wh_arena_copy_floats(wh_arena *arena, const void *data, wh_type type,
                                              int count, float **floats);

typedef struct wh_linear_part {
    const char *name; /* for messages */
    wh_weight weight;
    int outputs;
} wh_linear_part;

/* Checks a part, and fills in its defaults. */
WH_PRIVATE_API wh_status wh_resolve_part(wh_linear_part *part, int inputs);

/* Outputs first .. first + count - 1 of a part whose defaults are filled in. */
static inline wh_linear_part wh_slice_part(wh_linear_part part, int64_t first, int count) {
    wh_weight *w = &part.weight;
    w->data = (const char *)w->data + first * w->output_stride * wh_type_bytes(w->type);
    if (w->bias) w->bias = (const char *)w->bias + first * wh_type_bytes(w->bias_type);
    part.outputs = count;
    return part;
}

/* Checks a type to keep weights in, and replaces 0 by f32. */
static inline wh_status wh_resolve_weight_type(wh_type given, wh_type *type) {
    return wh_resolve_format("weight_type", given, WH_F32, WH_FOR_WEIGHTS, type);
}

/* The type of the embeddings and the head, which lose the most in 4 bits, beside weights of `type`.
 */
static inline wh_type wh_table_type(wh_type type) { return type == WH_INT4 ? WH_INT8 : type; }

/* One name for a quantised checkpoint's mixture of types, by its mean bits a weight. */
static inline wh_type wh_nearest_weight_type(double bits) { return bits < 6 ? WH_INT4 : WH_INT8; }

/* What this many weights take in that type, without the padding of tiles. It sticks at SIZE_MAX. */
WH_PRIVATE_API size_t wh_weight_bytes(wh_type type, size_t weights);

typedef struct wh_stored_form {
    const wh_grouping *grouping; /* if the weights are whole rows of quants */
    wh_type kept_as;             /* what holds them well otherwise; 0 for a plain array */
} wh_stored_form;

/* For weights that are not in memory. A wh_weight's data and bias are then addresses that only
 * `read` understands. It is called on any thread, and leaves its failures to its owner. */
typedef struct wh_weight_reader {
    void (*read)(const void *source, const void *address, size_t bytes, void *to);
    const void *source;
    wh_buffer staging; /* what has been read and not yet packed; the owner frees it */
    /* Optional, for quantised checkpoints. `read` gives their weights as f32. */
    wh_stored_form (*form)(const void *source, const void *address, int inputs);
    void (*read_quants)(const void *source, const void *address, int rows, wh_quant_slice *slices);
} wh_weight_reader;

/* to[count] = the elements at an address, which is in memory if reader is NULL. */
WH_PRIVATE_API wh_status wh_read_floats(const wh_weight_reader *reader, const void *address,
                                        wh_type type, int64_t count, float *to);

/* How matrices are kept. They last as long as the arena, and so does the memory of a failed one. */
typedef struct wh_store {
    wh_arena *arena;
    wh_type type;
    int threads; /* for packing; at least 1 */
    /* Optional. Called on the caller's thread, with the count of weights packed since its last
     * call. */
    void (*packed)(void *context, int64_t weights);
    void *context;
    wh_weight_reader *reader; /* optional */
    bool as_stored;           /* `type` is only for the reader's plain arrays */
} wh_store;

/* Stacks parts[count] into one matrix, so that one pass gives all their outputs side by side. */
WH_PRIVATE_API wh_status wh_linear_create(const wh_store *store, const wh_linear_part *parts,
                                          int count, int inputs, const wh_linear **linear);

/* A matrix for each head, which takes that head's inputs to its outputs. Their weights lie
 * head_stride elements apart, and they share one bias. */
wh_status wh_linear_create_per_head(const wh_store *store, const wh_linear_part *part, int heads,
                                    int64_t head_stride, int inputs, const wh_linear **linear);

/* The scratch memory that wh_linear_apply needs for each head of a matrix with this many inputs. */
WH_PRIVATE_API size_t wh_linear_scratch_bytes(int inputs, int64_t rows);

/* x is [rows][inputs] and y is [rows][outputs]; they must not overlap. threads is at least 1. */
WH_PRIVATE_API void wh_linear_apply(const wh_linear *linear, const float *x, int64_t rows, float *y,
                                    void *scratch, int threads);

/* y = f(W x + b) */
WH_PRIVATE_API void wh_linear_apply_activated(const wh_linear *linear, wh_activation f,
                                              const float *x, int64_t rows, float *y, void *scratch,
                                              int threads);

/* x = down(f(up x)), by way of inner[rows][down's inputs]. If gated, `up` has two equal parts, gate
 * and up, and down takes f(gate) * up. */
void wh_linear_apply_mlp(const wh_linear *up, wh_activation f, bool gated, const wh_linear *down,
                         float *x, int64_t rows, float *inner, void *scratch, int threads);

/* Rows that lie together and go through one matrix. */
typedef struct wh_linear_run {
    const wh_linear *linear;
    int64_t first_row, rows;
} wh_linear_run;

/* y = f(W x + b) for runs[count], whose matrices have equal sizes, in one loop over all tiles. The
 * runs cover the rows in order. f is NULL for no activation. Row i takes row sources[i] of x or,
 * if sources is NULL, row i. */
void wh_linear_apply_runs(const wh_linear_run *runs, int count, const wh_activation *f, bool gated,
                          const float *x, const int64_t *sources, float *y, void *scratch,
                          int threads);

/* A [rows][heads][width] array. */
typedef struct wh_rows {
    float *data;
    int64_t stride, head_stride;
} wh_rows;

static inline float *wh_row_of(wh_rows rows, int64_t row, int head) {
    return rows.data + row * rows.stride + head * rows.head_stride;
}

void wh_linear_apply_strided(const wh_linear *linear, wh_rows x, int64_t rows, wh_rows y,
                             void *scratch, int threads);

/* Rows outputs[rows] of a W of one part, as [rows][inputs]: an embedding table and a tied output
 * matrix are one copy. */
WH_PRIVATE_API void wh_linear_get_rows(const wh_linear *linear, const int32_t *outputs,
                                       int64_t rows, float *y, int threads);

#endif
