/* Folds the norms of queries and keys into their projections, and takes them out again. */
#include <math.h>

#include "convert/fit.h"

/* The mean square of each of m's outputs, as [heads][dim]. */
static wh_status measure(wh_workspace *w, const wh_head_norm *norm, wh_matrix m,
                         wh_matrix *squares) {
    wh_matrix correlated;
    WH_TRY(wh_matrix_create(w, m.rows / norm->gain.columns, norm->gain.columns, squares));
    WH_TRY(wh_matrix_create(w, m.rows, m.columns, &correlated));
    wh_multiply(w, correlated, m, norm->moment, 0);
    for (int i = 0; i < m.rows; i++)
        squares->data[i] = wh_matrix_dot(wh_rows_of(correlated, i, 1), wh_rows_of(m, i, 1));
    return WH_OK;
}

wh_status wh_head_norm_absorb(wh_workspace *w, wh_head_norm *norm, wh_matrix m) {
    wh_matrix squares;
    WH_TRY(measure(w, norm, m, &squares));
    int heads = squares.rows, dim = squares.columns;
    WH_TRY(wh_matrix_create(w, 1, dim, &norm->shares));
    norm->size = 0;
    for (int h = 0; h < heads; h++) {
        double mean = 0;
        for (int j = 0; j < dim; j++) mean += wh_matrix_row(squares, h)[j] / dim;
        if (!(mean > 0)) continue;
        norm->size += sqrt(mean) / heads;
        wh_matrix_add(norm->shares, 1 / (mean * heads), wh_rows_of(squares, h, 1));
        for (int j = 0; j < dim; j++)
            wh_matrix_scale(wh_rows_of(m, h * dim + j, 1), norm->gain.data[j] / sqrt(mean));
    }
    return WH_OK;
}

/* A rotary pair with equal gains may have been rotated, so its two dimensions are taken together.
 */
static double new_gain(const wh_head_norm *norm, wh_matrix squares, int j) {
    const double *gain = norm->gain.data;
    int partner = (j + squares.columns / 2) % squares.columns;
    if (fabs(gain[partner]) != fabs(gain[j])) partner = j;
    double fitted = 0, share = norm->shares.data[j] + norm->shares.data[partner];
    for (int h = 0; h < squares.rows; h++)
        fitted +=
            (wh_matrix_row(squares, h)[j] + wh_matrix_row(squares, h)[partner]) / squares.rows;
    return share > 0 ? copysign(sqrt(fitted / share), gain[j]) : 0;
}

wh_status wh_head_norm_restore(wh_workspace *w, const wh_head_norm *norm, wh_matrix m) {
    wh_matrix squares, gain;
    WH_TRY(measure(w, norm, m, &squares));
    int dim = squares.columns;
    WH_TRY(wh_matrix_create(w, 1, dim, &gain));
    for (int j = 0; j < dim; j++) gain.data[j] = new_gain(norm, squares, j);
    for (int i = 0; i < m.rows; i++)
        if (gain.data[i % dim] != 0)
            wh_matrix_scale(wh_rows_of(m, i, 1), norm->size / gain.data[i % dim]);
    wh_matrix_copy(norm->gain, gain);
    return WH_OK;
}
