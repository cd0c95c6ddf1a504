/* The shapes that the attention benchmark times, and the work that each one is. */
#ifndef WH_CLI_BENCH_CASE_H
#define WH_CLI_BENCH_CASE_H

#include "writehead/base.h"

/* Causal attention of the last `queries` of `tokens` tokens, in each of `batch` sequences. */
typedef struct bench_case {
    const char *name;
    int batch, heads, kv_heads, head_dim, value_dim, queries, tokens;
    int layers; /* caches that are read in turn; 0: bench_case_complete chooses */
    wh_type type;
} bench_case;

enum { BENCH_CASES = 10, BENCH_MAX_LAYERS = 256 };

/* The standard cases, without a type. */
extern const bench_case bench_cases[BENCH_CASES];

/* Checks the shape and chooses its layers. */
wh_status bench_case_complete(bench_case *shape);

/* One layer's keys and values, without page rounding. SIZE_MAX if that overflows. */
size_t bench_case_bytes(const bench_case *shape);

/* One layer's multiplications plus additions, in Q K^T and P V, over the keys that are seen. */
double bench_case_operations(const bench_case *shape);

#endif
