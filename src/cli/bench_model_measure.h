/* Timing a loaded model on random tokens: a prefill, and the decoding that follows it. */
#ifndef WH_CLI_BENCH_MODEL_MEASURE_H
#define WH_CLI_BENCH_MODEL_MEASURE_H

#include "cli/runner.h"

typedef struct bench_model_case {
    int batch, tokens,
        decode;     /* sequences, and the tokens of each that are prefilled and decoded */
    double seconds; /* runs are repeated for this long */

    /* The result. Speeds are medians over the runs, in tokens a second of all the sequences. */
    int runs;
    double prefill_speed, decode_speed; /* 0 without such tokens */
    double step_bytes;                  /* the weights and the cache that a decode step reads */
    double bytes_per_second, decode_bound;
} bench_model_case;

wh_status bench_model_measure(const runner *r, bench_model_case *c);

#endif
