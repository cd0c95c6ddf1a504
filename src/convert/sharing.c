/* Fits a shared key or value by alternating least squares. */
#include <math.h>

#include "convert/fit.h"

/* Enough to make a singular system solvable, and too little to show in f32. */
static const double DAMPING = 1e-10;

/* A round that removes less of the error is the last. */
static const double SETTLED = 3e-4;

/* The mean of R a C b^T R^T, given a C. */
static void rotated_moment(const wh_sharing *s, wh_matrix to, wh_matrix correlated, wh_matrix b) {
    wh_multiply(s->workspace, to, correlated, wh_transposed(b), 0);
    wh_rope_average_apply(&s->rope, to, false);
}

wh_status wh_sharing_prepare(wh_sharing *s) {
    wh_workspace *w = s->workspace;
    int dim = s->dim, heads = s->own.rows / dim;
    WH_TRY(wh_matrix_create(w, heads * dim, dim, &s->maps));
    WH_TRY(wh_matrix_create(w, heads, 1, &s->energies));
    WH_TRY(wh_matrix_create(w, heads * dim, s->own.columns, &s->correlated));
    WH_TRY(wh_matrix_create(w, dim, s->own.columns, &s->wide));
    WH_TRY(wh_matrix_create(w, dim, dim, &s->square));
    WH_TRY(wh_matrix_create(w, heads * dim, dim, &s->cross));
    WH_TRY(wh_matrix_create(w, heads * dim, dim, &s->weighted));
    WH_TRY(wh_matrix_create(w, 1, heads, &s->errors));
    wh_multiply(w, s->correlated, s->own, s->moment, 0);
    for (int h = 0; h < heads; h++) {
        rotated_moment(s, s->square, wh_head_of(s->correlated, h, dim), wh_head_of(s->own, h, dim));
        s->energies.data[h] = wh_matrix_dot(wh_head_of(s->metrics, h, dim), s->square);
    }
    return WH_OK;
}

static wh_status factor_square(const wh_sharing *s) {
    wh_matrix_damp(s->square, DAMPING, DAMPING * 1e-3);
    return wh_matrix_factor(s->square);
}

/* Puts the factor of the shared outputs' moment in s->square. */
static wh_status factor_moment(const wh_sharing *s, wh_matrix shared) {
    wh_multiply(s->workspace, s->wide, shared, s->moment, 0);
    rotated_moment(s, s->square, s->wide, shared);
    return factor_square(s);
}

typedef struct map_solver {
    wh_sharing sharing; /* with a workspace of one thread */
    const int *heads;
    wh_matrix shared;
} map_solver;

/* A map is the regression of the head's own outputs on the shared ones. */
static void solve_map(void *context, int64_t index, int worker) {
    (void)worker;
    const map_solver *r = context;
    const wh_sharing *s = &r->sharing;
    int h = r->heads[index];
    wh_matrix map = wh_head_of(s->maps, h, s->dim), cross = wh_head_of(s->cross, h, s->dim);
    wh_matrix weighted = wh_head_of(s->weighted, h, s->dim);
    rotated_moment(s, cross, wh_head_of(s->correlated, h, s->dim), r->shared);
    wh_matrix_copy(map, cross);
    wh_matrix_divide(map, s->square, WH_RIGHT);
    wh_multiply(s->workspace, weighted, wh_head_of(s->metrics, h, s->dim), map, 0);
    s->errors.data[h] = fmax(0, s->energies.data[h] - wh_matrix_dot(weighted, cross));
}

wh_status wh_sharing_solve_maps(wh_sharing *s, const int *heads, int count, wh_matrix shared,
                                double *total) {
    WH_TRY(factor_moment(s, shared));
    map_solver r = {*s, heads, shared};
    r.sharing.workspace = &(wh_workspace){.threads = 1};
    wh_matrix_loop(s->workspace, count, solve_map, &r);
    *total = 0;
    for (int i = 0; i < count; i++) *total += s->errors.data[heads[i]];
    return WH_OK;
}

/* Sums A^T M A in s->square, and gives the head's A^T M. */
static wh_matrix add_metric(const wh_sharing *s, int head, bool first) {
    wh_matrix map = wh_head_of(s->maps, head, s->dim),
              weighted = wh_head_of(s->weighted, head, s->dim);
    wh_multiply(s->workspace, weighted, wh_transposed(map), wh_head_of(s->metrics, head, s->dim),
                0);
    wh_multiply(s->workspace, s->square, weighted, map, !first);
    return weighted;
}

/* The normal equations are  sum of mean(R^T A^T M A R) S = sum of mean(R^T A^T M R) P. */
static wh_status solve_shared(wh_sharing *s, const int *heads, int count, wh_matrix shared) {
    const wh_workspace *w = s->workspace;
    for (int i = 0; i < count; i++) {
        int h = heads[i];
        wh_matrix weighted = add_metric(s, h, i == 0);
        wh_rope_average_apply(&s->rope, weighted, true);
        wh_multiply(w, shared, weighted, wh_head_of(s->own, h, s->dim), i > 0);
    }
    wh_rope_average_apply(&s->rope, s->square, true);
    WH_TRY(factor_square(s));
    wh_matrix_divide(shared, s->square, WH_LEFT);
    return WH_OK;
}

wh_status wh_sharing_refine(wh_sharing *s, const int *heads, int count, wh_matrix shared) {
    enum { MOST_ROUNDS = 60 };
    double before = INFINITY, error;
    WH_TRY(wh_sharing_solve_maps(s, heads, count, shared, &error));
    for (int round = 0; round < MOST_ROUNDS && error < before * (1 - SETTLED); round++) {
        before = error;
        WH_TRY(solve_shared(s, heads, count, shared));
        WH_TRY(wh_sharing_solve_maps(s, heads, count, shared, &error));
    }
    return WH_OK;
}

wh_status wh_sharing_whiten(wh_sharing *s, const int *heads, int count, wh_matrix shared) {
    WH_TRY(factor_moment(s, shared));
    wh_matrix_whiten(shared, s->square);
    wh_matrix_scale(shared, sqrt(wh_matrix_dot(s->square, s->square) / s->dim));
    return wh_sharing_solve_maps(s, heads, count, shared, &(double){0});
}

wh_status wh_sharing_balance(wh_sharing *s, const int *heads, int count, wh_matrix shared) {
    WH_TRY(wh_sharing_whiten(s, heads, count, shared));
    for (int i = 0; i < count; i++) add_metric(s, heads[i], i == 0);
    wh_matrix_damp(s->square, 0, DAMPING);
    WH_TRY(wh_matrix_raise(s->workspace, s->square, 0.25));
    wh_matrix_scale(s->square, sqrt(s->dim / wh_matrix_dot(s->square, s->square)));
    wh_multiply(s->workspace, s->wide, s->square, shared, 0);
    wh_matrix_copy(shared, s->wide);
    return wh_sharing_solve_maps(s, heads, count, shared, &(double){0});
}
