/* The median of some timings. */
#ifndef WH_BASE_MEDIAN_H
#define WH_BASE_MEDIAN_H

#include <stdlib.h>

static inline int wh_compare_doubles(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

/* Sorts values[count], of which there is at least one. */
static inline double wh_median(double *values, int count) {
    qsort(values, count, sizeof *values, wh_compare_doubles);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

#endif
