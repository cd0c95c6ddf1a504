/* Matrices of doubles, on OpenBLAS and LAPACKE. */
#include "convert/matrix.h"

#include <cblas.h>
#include <lapacke.h>
#include <math.h>
#include <string.h>
#include <sys/mman.h>

#include "base/sizes.h"

#define NOT_FINITE "the weights or their activations are not all finite"

/* OpenBLAS maps a buffer of up to 128 MiB and a page for each thread that is inside it at once, and
 * keeps them. If that fails it tries again for ever, so it is only called where there is room. */
enum { BUFFER_MIB = 129 };

/* Whether the process's limits, such as `ulimit -v` and `-d`, allow that many more buffers. */
static bool has_room(int64_t buffers) {
    size_t bytes = (size_t)buffers * BUFFER_MIB << 20;
    void *trial = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return trial != MAP_FAILED && munmap(trial, bytes) == 0;
}

wh_status wh_matrix_reserve_buffer(void) {
    if (!has_room(1))
        return WH_FAIL(
            WH_NO_MEMORY,
            "out of memory: calibration needs %d MiB of address space for OpenBLAS; raise "
            "the limit on memory, or use --method mean",
            BUFFER_MIB);
    /* Unlike a small product, a factorisation of any size uses the buffer. */
    return wh_matrix_factor((wh_matrix){&(double){1}, 1, 1, 1});
}

wh_status wh_matrix_create(wh_workspace *w, int rows, int columns, wh_matrix *m) {
    size_t bytes = wh_size_mul(wh_size_mul(rows, columns), sizeof(double));
    *m = (wh_matrix){wh_arena_take(&w->arena, bytes, "a layer's statistics"), rows, columns,
                     columns};
    return m->data ? WH_OK : WH_NO_MEMORY;
}

void wh_matrix_copy(wh_matrix to, wh_matrix from) {
    for (int i = 0; i < to.rows; i++)
        memcpy(wh_matrix_row(to, i), wh_matrix_row(from, i), to.columns * sizeof(double));
}

void wh_matrix_scale(wh_matrix m, double factor) {
    for (int i = 0; i < m.rows; i++)
        for (int j = 0; j < m.columns; j++) wh_matrix_row(m, i)[j] *= factor;
}

void wh_matrix_add(wh_matrix to, double factor, wh_matrix from) {
    for (int i = 0; i < to.rows; i++)
        for (int j = 0; j < to.columns; j++)
            wh_matrix_row(to, i)[j] += factor * wh_matrix_row(from, i)[j];
}

double wh_matrix_dot(wh_matrix a, wh_matrix b) {
    double sum = 0;
    for (int i = 0; i < a.rows; i++)
        for (int j = 0; j < a.columns; j++) sum += wh_matrix_row(a, i)[j] * wh_matrix_row(b, i)[j];
    return sum;
}

static double trace(wh_matrix m) {
    double sum = 0;
    for (int i = 0; i < m.rows; i++) sum += wh_matrix_row(m, i)[i];
    return sum;
}

void wh_matrix_damp(wh_matrix m, double own, double shared) {
    double least = shared * trace(m) / m.rows + 1e-100;
    for (int i = 0; i < m.rows; i++) wh_matrix_row(m, i)[i] += own * wh_matrix_row(m, i)[i] + least;
}

/* A product is cut into tiles of c, whose size is fixed so that the bits are. */
enum { TILE = 192 };

typedef struct product {
    wh_matrix c, a, b;
    double keep;
    bool symmetric; /* a tile below the diagonal is a copy of one above */
} product;

static void multiply_tile(void *context, int64_t tile, int worker) {
    (void)worker;
    const product *p = context;
    wh_matrix c = p->c, a = p->a, b = p->b;
    int64_t across = wh_ceil_div(c.columns, TILE);
    int row = (int)(tile / across) * TILE, column = (int)(tile % across) * TILE;
    int rows = (int)wh_min(TILE, c.rows - row), columns = (int)wh_min(TILE, c.columns - column);
    if (p->symmetric && row > column) return;
    cblas_dgemm(CblasRowMajor, a.transposed ? CblasTrans : CblasNoTrans,
                b.transposed ? CblasTrans : CblasNoTrans, rows, columns,
                a.transposed ? a.rows : a.columns, 1,
                a.transposed ? a.data + row : wh_matrix_row(a, row), a.stride,
                b.transposed ? wh_matrix_row(b, column) : b.data + column, b.stride, p->keep,
                wh_matrix_row(c, row) + column, c.stride);
    for (int j = column; p->symmetric && row < column && j < column + columns; j++)
        for (int i = row; i < row + rows; i++) wh_matrix_row(c, j)[i] = wh_matrix_row(c, i)[j];
}

void wh_matrix_loop(const wh_workspace *w, int64_t count, wh_loop_body *body, void *context) {
    enum { MOST_CALLERS = 64 }; /* that OpenBLAS has buffers for */
    int threads = (int)wh_min(w->threads, MOST_CALLERS);
    /* Each thread may also need a stack and a heap, and later steps need room too. */
    if (threads > 1 && count > 1 && !has_room(2 * wh_min(threads, count))) threads = 1;
    wh_parallel_for(threads, count, body, context);
}

static void multiply(const wh_workspace *w, product p) {
    wh_matrix_loop(w, wh_ceil_div(p.c.rows, TILE) * wh_ceil_div(p.c.columns, TILE), multiply_tile,
                   &p);
}

void wh_multiply(const wh_workspace *w, wh_matrix c, wh_matrix a, wh_matrix b, double keep) {
    multiply(w, (product){c, a, b, keep});
}

void wh_add_moment(const wh_workspace *w, wh_matrix sum, wh_matrix x) {
    multiply(w, (product){sum, wh_transposed(x), x, 1, .symmetric = true});
}

wh_status wh_matrix_factor(wh_matrix s) {
    /* By columns, our lower triangle is the upper one. */
    if (LAPACKE_dpotrf_work(LAPACK_COL_MAJOR, 'U', s.rows, s.data, s.stride) != 0)
        return WH_FAIL(WH_INVALID, NOT_FINITE);
    for (int i = 0; i < s.rows; i++)
        memset(wh_matrix_row(s, i) + i + 1, 0, (s.rows - i - 1) * sizeof(double));
    return WH_OK;
}

static void solve_triangle(wh_matrix b, wh_matrix factor, wh_side side, bool transposed) {
    cblas_dtrsm(CblasRowMajor, side == WH_LEFT ? CblasLeft : CblasRight, CblasLower,
                transposed ? CblasTrans : CblasNoTrans, CblasNonUnit, b.rows, b.columns, 1,
                factor.data, factor.stride, b.data, b.stride);
}

void wh_matrix_divide(wh_matrix b, wh_matrix factor, wh_side side) {
    solve_triangle(b, factor, side, side == WH_RIGHT);
    solve_triangle(b, factor, side, side == WH_LEFT);
}

void wh_matrix_whiten(wh_matrix b, wh_matrix factor) { solve_triangle(b, factor, WH_LEFT, false); }

wh_status wh_matrix_raise(wh_workspace *w, wh_matrix s, double power) {
    wh_matrix vectors, values, scratch;
    WH_TRY(wh_matrix_create(w, s.rows, s.rows, &vectors));
    WH_TRY(wh_matrix_create(w, 1, s.rows, &values));
    WH_TRY(wh_matrix_create(w, 3, s.rows, &scratch));
    wh_matrix_copy(vectors, s);
    if (LAPACKE_dsyev_work(LAPACK_COL_MAJOR, 'V', 'U', s.rows, vectors.data, s.rows, values.data,
                           scratch.data, 3 * s.rows) != 0)
        return WH_FAIL(WH_INVALID, NOT_FINITE);
    for (int i = 0; i < s.rows; i++)
        wh_matrix_scale(wh_rows_of(vectors, i, 1), pow(fmax(values.data[i], 0), power / 2));
    wh_multiply(w, s, wh_transposed(vectors), vectors, 0);
    return WH_OK;
}
