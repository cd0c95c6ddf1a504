/* Runs the row kernels over a batch. */
#include "layer/rowwise.h"

#include "base/parallel.h"
#include "kernels/kernels.h"

typedef struct normalizing {
    const wh_kernels *kernels;
    const wh_norm *norm;
    float *x, *y;
    const float *addend;
} normalizing;

static void normalize_row(void *context, int64_t row) {
    const normalizing *n = context;
    int64_t at = row * n->norm->width;
    n->kernels->normalize(n->norm, n->x + at, n->addend ? n->addend + at : NULL, n->y + at);
}

void wh_add_and_normalize(const wh_norm *norm, float *x, const float *addend, int64_t rows,
                          float *y, int threads) {
    normalizing n = {wh_chosen_kernels(), norm, x, y, addend};
    wh_for_rows(rows, norm->width, threads, normalize_row, &n);
}

typedef struct activating {
    const wh_kernels *kernels;
    wh_activation f;
    bool gated;
    int width;
    const float *x;
    float *y;
} activating;

static void activate_row(void *context, int64_t row) {
    const activating *a = context;
    const float *x = a->x + row * a->width * (a->gated ? 2 : 1);
    a->kernels->activate(a->f, x, a->gated ? x + a->width : NULL, a->width, a->y + row * a->width);
}

void wh_activate(wh_activation f, bool gated, const float *x, int64_t rows, int width, float *y,
                 int threads) {
    activating a = {wh_chosen_kernels(), f, gated, width, x, y};
    wh_for_rows(rows, width, threads, activate_row, &a);
}

double wh_log_sum_exp(const float *x, int count) {
    return wh_chosen_kernels()->log_sum_exp(x, count);
}
