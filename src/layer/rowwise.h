/* The operations between a model's matrices. Each treats every row alone, in f32.
 * They cannot fail once a wh_linear or wh_layer exists. threads is at least 1. */
#ifndef WH_LAYER_ROWWISE_H
#define WH_LAYER_ROWWISE_H

#include "base/error.h"
#include "kernels/rows.h"

/* x += addend unless that is NULL; then y = norm(x). All are [rows][norm->width]; y may be addend.
 */
WH_PRIVATE_API void wh_add_and_normalize(const wh_norm *norm, float *x, const float *addend,
                                         int64_t rows, float *y, int threads);

/* y = f(x), with x and y [rows][width]. If gated, a row of x is [gate][up], twice as wide, and
 * y = f(gate) * up. x and y must not overlap. */
WH_PRIVATE_API void wh_activate(wh_activation f, bool gated, const float *x, int64_t rows,
                                int width, float *y, int threads);

/* log(sum(exp(x[count]))) */
WH_PRIVATE_API double wh_log_sum_exp(const float *x, int count);

#endif
