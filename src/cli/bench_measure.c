/* Warms a workload up, takes the median of its passes and works out its floor. */
#include "cli/bench_measure.h"

#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/median.h"
#include "base/memory.h"
#include "cli/bench_workload.h"
#include "cli/cli.h"
#include "cli/floor.h"

enum { MIN_PASSES = 3, MAX_PASSES = 1 << 20 };

#define WARM_UP_SHARE 0.25 /* of the timed seconds */

/* Runs at least min_passes, for at least this long, and notes the seconds that each took. */
static wh_status time_passes(bench_workload *workload, double seconds, int min_passes,
                             double times[MAX_PASSES], int *passes) {
    double start = wh_seconds(), deadline = start + seconds;
    for (*passes = 0; *passes < min_passes || (start < deadline && *passes < MAX_PASSES);) {
        WH_TRY(bench_workload_run(workload));
        double end = wh_seconds();
        times[(*passes)++] = end - start;
        start = end;
    }
    return WH_OK;
}

static wh_status measure_time(const bench_case *shape, const bench_method *method,
                              bench_result *result) {
    double *times = wh_calloc(MAX_PASSES, sizeof *times, "the benchmark's times");
    if (!times) return WH_NO_MEMORY;
    bench_workload *workload = NULL;
    int passes = 0;
    wh_status status = bench_workload_create(shape, method->plain, method->threads, &workload);
    if (!status) status = time_passes(workload, WARM_UP_SHARE * method->seconds, 1, times, &passes);
    if (!status) status = time_passes(workload, method->seconds, MIN_PASSES, times, &passes);
    if (!status) {
        result->microseconds = 1e6 * wh_median(times, passes) / shape->layers;
        result->passes = passes;
        result->relative_error = bench_workload_error(workload);
    }
    bench_workload_destroy(workload);
    free(times);
    return status;
}

static wh_status measure_floor(const bench_case *shape, int threads, bench_result *result) {
    size_t bytes = bench_case_bytes(shape);
    WH_TRY(floor_bandwidth(bytes * shape->layers, threads, &result->bytes_per_second));
    WH_TRY(floor_arithmetic(shape->type, threads, &result->operations_per_second));
    double reading = (double)bytes / result->bytes_per_second;
    double arithmetic = bench_case_operations(shape) / result->operations_per_second;
    result->floor_microseconds = 1e6 * fmax(reading, arithmetic);
    result->memory_binds = reading >= arithmetic;
    return WH_OK;
}

wh_status bench_measure(const bench_case *shape, const bench_method *method, bench_result *result) {
    WH_TRY(measure_time(shape, method, result));
    return measure_floor(shape, method->threads, result);
}
