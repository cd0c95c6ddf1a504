/* The shapes that the attention benchmark times, and the work that each one is. */
#ifndef WH_CLI_BENCH_CASE_H
#define WH_CLI_BENCH_CASE_H

#include "writehead/cache.h"

/* Causal attention of the last `queries` of `tokens` tokens, in each of `batch` sequences. */
typedef struct bench_case {
    const char *name;
    int batch, heads, kv_heads, head_dim, value_dim, queries, tokens;
    int layers;  /* caches that are read in turn; 0: bench_case_complete chooses */
    bool latent; /* MLA: the values are the front of the keys */
    int window;  /* 0: none */
    int shared;  /* leading tokens that all sequences hold in the same pages */
    wh_type type;
} bench_case;

enum { BENCH_CASES = 10, BENCH_MAX_LAYERS = 256 };

/* The standard cases, without a type. */
extern const bench_case bench_cases[BENCH_CASES];

/* Checks the shape and chooses its layers. */
wh_status bench_case_complete(bench_case *shape);

wh_kv_shape bench_case_kv_shape(const bench_case *shape);

/* The type of the queries, the outputs and the keys and values before they are stored. */
wh_type bench_case_tensor_type(const bench_case *shape);

/* The keys and values that one layer reads, without page rounding. SIZE_MAX if that overflows. */
size_t bench_case_bytes(const bench_case *shape);

/* One layer's multiplications plus additions, in Q K^T and P V, over the keys that are seen. */
double bench_case_operations(const bench_case *shape);

#endif
