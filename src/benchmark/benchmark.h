/* Timing attention and whole models, and the limits that this machine sets for them. */
#ifndef WH_BENCHMARK_BENCHMARK_H
#define WH_BENCHMARK_BENCHMARK_H

#include "formats/formats.h"
#include "writehead/model.h"

/* ---- The machine's limits, measured with loops that do nothing else ---- */

/* Bytes a second that `threads` threads read from a block of memory of this size. */
wh_status floor_bandwidth(size_t bytes, int threads, double *rate);

/* Multiplications plus additions a second, in the products with weights or keys of this type. */
wh_status floor_arithmetic(wh_type type, wh_use use, int threads, double *rate);

/* ---- One layer of attention ---- */

/* Causal attention of the last `queries` of `tokens` tokens, in each of `batch` sequences. */
typedef struct bench_case {
    const char *name;
    int batch, heads, kv_heads, head_dim, value_dim, queries, tokens;
    int layers;  /* caches that are read in turn */
    bool latent; /* MLA: the values are the front of the keys */
    int window;  /* 0: none */
    int shared;  /* leading tokens that all sequences hold in the same pages */
    wh_type type;
} bench_case;

enum { BENCH_CASES = 10, BENCH_MAX_LAYERS = 256 };

/* The standard cases, without a type. */
extern const bench_case bench_cases[BENCH_CASES];

/* One of a seed's endless series, without a type. Every third is a prefill, whole or its last
 * chunk. */
bench_case bench_random_case(int seed, int index);

/* The layers that a case needs for its keys to come from memory, and not from the CPU's caches. */
int bench_case_usual_layers(const bench_case *shape);

wh_kv_shape bench_case_kv_shape(const bench_case *shape);

/* The keys and values that one layer reads, without page rounding. SIZE_MAX if that overflows. */
size_t bench_case_bytes(const bench_case *shape);

/* One layer's multiplications plus additions, in Q K^T and P V, over the keys that are seen. */
double bench_case_operations(const bench_case *shape);

typedef struct bench_method {
    bool plain; /* row-major tensors through wh_attention, and not pages through a plan */
    int threads;
    double seconds; /* of timing, after the warm-up */
} bench_method;

/* Times are for one layer. */
typedef struct bench_result {
    double microseconds; /* the median over passes through all layers */
    int passes;
    double relative_error; /* L2, of the last output row against float64 arithmetic */

    double floor_microseconds;
    bool memory_binds; /* reading the cache takes longer than the arithmetic */
    double bytes_per_second, operations_per_second;
} bench_result;

/* A case that does not fit in the available memory is refused before anything is allocated. */
wh_status bench_attention(const bench_case *shape, const bench_method *method,
                          bench_result *result);

/* ---- A loaded model on random tokens: a prefill, and the decoding that follows it ---- */

typedef struct bench_model_case {
    const wh_model *model;
    wh_type kv_type, kv_value_type;
    int threads, prefill_chunk;
    int batch;          /* sequences */
    int tokens, decode; /* of each sequence, that are prefilled and that are decoded */
    double seconds;     /* runs are repeated for this long */

    /* From bench_model_size. */
    wh_cache_desc cache;
    double memory_bytes;    /* of the cache and the logits */
    double step_bytes;      /* the weights and the cache that a step reads, half-way through */
    double step_operations; /* multiplications plus additions, with the weights alone */

    /* From bench_model_time. Speeds are medians, in tokens a second of all the sequences. */
    int runs;
    double prefill_speed, decode_speed; /* 0 without such tokens */
    double bytes_per_second, operations_per_second;
    double memory_bound, arithmetic_bound; /* on decode_speed */
} bench_model_case;

/* Call them in this order. */
wh_status bench_model_size(bench_model_case *c);
wh_status bench_model_time(bench_model_case *c);

#endif
