/* The operations between a model's matrices. Each treats every row alone, in f32.
 * They cannot fail once a wh_linear or wh_layer exists. threads is at least 1. */
#ifndef WH_NN_ROWWISE_H
#define WH_NN_ROWWISE_H

#include "base/error.h"
#include "kernels/rows.h"

/* x += addend unless that is NULL; then y = norm(x). All are [rows][norm->width]; y may be addend.
 */
WH_PRIVATE_API void wh_add_and_normalize(const wh_norm *norm, float *x, const float *addend,
                                         int64_t rows, float *y, int threads);

/* x += addend. Both are [rows][width]. */
WH_PRIVATE_API void wh_add_rows(float *x, const float *addend, int64_t rows, int width,
                                int threads);

#endif
