/* Averages second moments over RoPE's angles. */
#include <math.h>

#include "convert/fit.h"

/* A distance counts as its inverse up to here, and as its inverse square beyond. The far ones must
 * count a little: pairs that were mixed for near ones alone would drift apart in a long text. */
enum { NEAR = 1024 };

/* Far distances are sampled ever more thinly. */
static int step_after(int64_t distance) { return 1 + (int)(distance / (NEAR / 2)); }

static double weight_of(int64_t distance) {
    double inverse = 1 / (double)(distance + 1);
    return step_after(distance) * inverse * fmin(1, NEAR * inverse);
}

wh_status wh_rope_average_create(wh_workspace *w, const float *frequencies, int pairs, int span,
                                 wh_rope_average *t) {
    int samples = 0;
    for (int64_t distance = 0; distance < span; distance += step_after(distance)) samples++;
    wh_matrix waves, products; /* a row of waves is [cosines][sines] */
    WH_TRY(wh_matrix_create(w, samples, 2 * pairs, &waves));
    WH_TRY(wh_matrix_create(w, 2 * pairs, 2 * pairs, &products));
    double total = 0;
    for (int64_t distance = 0, i = 0; distance < span; distance += step_after(distance), i++) {
        double *row = wh_matrix_row(waves, (int)i), weight = weight_of(distance);
        total += weight;
        for (int pair = 0; pair < pairs; pair++) {
            double angle = -(double)distance * frequencies[pair];
            row[pair] = sqrt(weight) * cos(angle);
            row[pairs + pair] = sqrt(weight) * sin(angle);
        }
    }
    wh_multiply(w, products, wh_transposed(waves), waves, 0);
    wh_matrix_scale(products, 1 / total);
    wh_matrix cosines = wh_head_of(products, 0, pairs), sines = wh_head_of(products, 1, pairs);
    *t = (wh_rope_average){wh_columns_of(cosines, 0, pairs), wh_columns_of(cosines, pairs, pairs),
                           wh_columns_of(sines, 0, pairs), wh_columns_of(sines, pairs, pairs)};
    return WH_OK;
}

void wh_rope_average_apply(const wh_rope_average *t, wh_matrix m, bool inverse) {
    int pairs = t->cos_cos.rows;
    double sign = inverse ? -1 : 1;
    for (int i = 0; i < pairs; i++) {
        double *top = wh_matrix_row(m, i), *bottom = wh_matrix_row(m, pairs + i);
        for (int j = 0; j < pairs; j++) {
            /* The block of pairs i and j is [a b; c d], and R is [cos -sin; sin cos] on each. */
            double a = top[j], b = top[pairs + j], c = bottom[j], d = bottom[pairs + j];
            double cc = wh_matrix_row(t->cos_cos, i)[j],
                   cs = sign * wh_matrix_row(t->cos_sin, i)[j];
            double ss = wh_matrix_row(t->sin_sin, i)[j],
                   sc = sign * wh_matrix_row(t->sin_cos, i)[j];
            top[j] = cc * a - cs * b - sc * c + ss * d;
            top[pairs + j] = cc * b + cs * a - sc * d - ss * c;
            bottom[j] = cc * c - cs * d + sc * a - ss * b;
            bottom[pairs + j] = cc * d + cs * c + sc * b + ss * a;
        }
    }
}
