/* Runs the row kernels over a batch. */
#include "nn/rowwise.h"

#include "kernels/kernels.h"
#include "nn/spread.h"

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
    wh_spread_rows(rows, norm->width, threads, normalize_row, &n);
}

typedef struct adding {
    const wh_kernels *kernels;
    float *x;
    const float *addend;
    int width;
} adding;

static void add_row(void *context, int64_t row) {
    const adding *a = context;
    int64_t at = row * a->width;
    a->kernels->add(a->x + at, a->addend + at, a->width, a->x + at);
}

void wh_add_rows(float *x, const float *addend, int64_t rows, int width, int threads) {
    wh_spread_rows(rows, width, threads, add_row, &(adding){wh_chosen_kernels(), x, addend, width});
}
