/* Timing one benchmark case against the machine's floor. */
#ifndef WH_CLI_BENCH_MEASURE_H
#define WH_CLI_BENCH_MEASURE_H

#include "cli/bench_case.h"

typedef struct bench_method {
    bool plain; /* see bench_workload_create */
    int threads;
    double seconds; /* of timing, after the warm-up */
} bench_method;

/* Times are for one layer. */
typedef struct bench_result {
    double microseconds; /* the median over passes through all layers */
    int passes;
    double relative_error; /* see bench_workload_error */

    double floor_microseconds;
    bool memory_binds; /* reading the cache takes longer than the arithmetic */
    double bytes_per_second, operations_per_second;
} bench_result;

/* shape has been through bench_case_complete. */
wh_status bench_measure(const bench_case *shape, const bench_method *method, bench_result *result);

#endif
