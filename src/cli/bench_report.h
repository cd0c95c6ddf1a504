/* The attention benchmark's tables and JSON. */
#ifndef WH_CLI_BENCH_REPORT_H
#define WH_CLI_BENCH_REPORT_H

#include <jansson.h>

#include "cli/bench_measure.h"

typedef struct bench_report {
    bench_method method;
    const char *isa; /* NULL if the cases are only listed, and have no results */
    int count;
    bench_case cases[BENCH_CASES];
    bench_result results[BENCH_CASES];
} bench_report;

/* One case as an object, or all of them under "cases". NULL on failure. */
json_t *bench_report_case_json(const bench_report *report, int index);
json_t *bench_report_json(const bench_report *report);

/* A row for each case, with one layer's figures. */
void bench_report_print(const bench_report *report);

/* Cases that differ only in their KV heads, as a whole model and relative to the first. */
void bench_report_print_comparison(const bench_report *report);

#endif
