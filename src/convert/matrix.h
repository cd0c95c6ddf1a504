/* Matrices of doubles, on OpenBLAS and LAPACKE. No result depends on the thread count. */
#ifndef WH_CONVERT_MATRIX_H
#define WH_CONVERT_MATRIX_H

#include "base/parallel.h"
#include "nn/linear.h"

/* Has OpenBLAS take the memory that it needs to run on one thread. Call it before any algebra. */
wh_status wh_matrix_reserve_buffer(void);

/* A row-major view. */
typedef struct wh_matrix {
    double *data;
    int rows, columns, stride;
    bool transposed; /* only as an operand of wh_multiply */
} wh_matrix;

/* Where the matrices of one job live until it ends, and the threads that it may use. */
typedef struct wh_workspace {
    wh_arena arena;
    int threads;
} wh_workspace;

/* A matrix of zeros. */
wh_status wh_matrix_create(wh_workspace *w, int rows, int columns, wh_matrix *m);

static inline double *wh_matrix_row(wh_matrix m, int row) {
    return m.data + (int64_t)row * m.stride;
}

static inline wh_matrix wh_rows_of(wh_matrix m, int first, int count) {
    return (wh_matrix){wh_matrix_row(m, first), count, m.columns, m.stride};
}

static inline wh_matrix wh_columns_of(wh_matrix m, int first, int count) {
    return (wh_matrix){m.data + first, m.rows, count, m.stride};
}

/* One head's rows, in a matrix that stacks heads of `dim` rows each. */
static inline wh_matrix wh_head_of(wh_matrix m, int head, int dim) {
    return wh_rows_of(m, head * dim, dim);
}

static inline wh_matrix wh_transposed(wh_matrix m) {
    m.transposed = !m.transposed;
    return m;
}

void wh_matrix_copy(wh_matrix to, wh_matrix from);
void wh_matrix_scale(wh_matrix m, double factor);

/* to += factor * from */
void wh_matrix_add(wh_matrix to, double factor, wh_matrix from);

/* The sum of the products of like elements. */
double wh_matrix_dot(wh_matrix a, wh_matrix b);

/* Adds to each element of the diagonal `own` times itself and `shared` times their mean. A matrix
 * that was positive semidefinite becomes definite, even if it was zero. */
void wh_matrix_damp(wh_matrix m, double own, double shared);

/* c = a b + keep * c */
void wh_multiply(const wh_workspace *w, wh_matrix c, wh_matrix a, wh_matrix b, double keep);

/* sum += x^T x, for a symmetric sum. */
void wh_add_moment(const wh_workspace *w, wh_matrix sum, wh_matrix x);

/* A loop on the workspace's threads, whose body may multiply and divide on one. */
void wh_matrix_loop(const wh_workspace *w, int64_t count, wh_loop_body *body, void *context);

/* Replaces a positive definite S by its Cholesky factor: the lower triangle L with L L^T = S. */
wh_status wh_matrix_factor(wh_matrix s);

typedef enum wh_side { WH_LEFT, WH_RIGHT } wh_side;

/* For such a factor, b = S^-1 b on the left, or b S^-1 on the right. */
void wh_matrix_divide(wh_matrix b, wh_matrix factor, wh_side side);

/* b = L^-1 b, whose rows are uncorrelated if S was their covariance. */
void wh_matrix_whiten(wh_matrix b, wh_matrix factor);

/* Raises a positive semidefinite matrix to a positive power. */
wh_status wh_matrix_raise(wh_workspace *w, wh_matrix s, double power);

#endif
