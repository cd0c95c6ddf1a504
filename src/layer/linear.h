/* y = W x + b, with W packed like a run of key tiles so that attention's micro-kernel serves it.
 * A row's result does not depend on the other rows or on the thread count. */
#ifndef WH_LAYER_LINEAR_H
#define WH_LAYER_LINEAR_H

#include "base/error.h"
#include "writehead/layer.h"

typedef struct wh_linear wh_linear;

typedef struct wh_linear_part {
    const char *name; /* for messages */
    wh_weight weight;
    int outputs;
} wh_linear_part;

/* Stacks parts[count] into one matrix of the given type (0: the first part's), so that one pass
 * gives all their outputs side by side. */
WH_PRIVATE_API wh_status wh_linear_create(const wh_linear_part *parts, int count, int inputs,
                                          wh_type type, int threads, wh_linear **linear);
WH_PRIVATE_API void wh_linear_destroy(wh_linear *linear);

/* The scratch memory that wh_linear_apply needs for any matrix with this many inputs. */
WH_PRIVATE_API size_t wh_linear_scratch_bytes(int inputs, int64_t rows);

/* x is [rows][inputs] and y is [rows][outputs]; they must not overlap. threads is at least 1. */
WH_PRIVATE_API void wh_linear_apply(const wh_linear *linear, const float *x, int64_t rows, float *y,
                                    void *scratch, int threads);

/* Row `output` of W, as [inputs]: an embedding table and a tied output matrix are one copy. */
WH_PRIVATE_API void wh_linear_get_row(const wh_linear *linear, int output, float *row);

#endif
