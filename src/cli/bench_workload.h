/* A benchmark case's seeded data, ready to run. */
#ifndef WH_CLI_BENCH_WORKLOAD_H
#define WH_CLI_BENCH_WORKLOAD_H

#include "cli/bench_case.h"

typedef struct bench_workload bench_workload;

/* plain: row-major tensors through wh_attention, rather than pages through a prepared plan.
 * A case that does not fit in the available memory is refused before anything is allocated. */
wh_status bench_workload_create(const bench_case *shape, bool plain, int threads,
                                bench_workload **workload);
void bench_workload_destroy(bench_workload *workload);

/* Attention over each layer in turn. */
wh_status bench_workload_run(bench_workload *workload);

/* The relative L2 error of the latest run's last output row, against float64 arithmetic. */
double bench_workload_error(const bench_workload *workload);

#endif
