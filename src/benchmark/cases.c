/* The table of standard benchmark cases, and their arithmetic. */
#include <math.h>

#include "benchmark/benchmark.h"
#include "formats/formats.h"

/* Between two reads of one layer's cache, a model reads all the others. Rotating through this much
 * makes the keys come from memory, as they do there, and not from the CPU's caches. */
#define ROTATION_BYTES ((size_t)256 << 20)

/* From this many queries on, the time is arithmetic wherever the keys come from. */
enum { PREFILL_QUERIES = 16 };

// clang-format off
const bench_case bench_cases[BENCH_CASES] = {
    /* name      batch heads  kv  dim value queries tokens */
    {"mqa-8k",       1,   32,  1, 128,  128,      1,  8192, .layers = 0},
    {"falcon-b8",    8,   71,  1,  64,   64,      1,  2048, .layers = 0},
    {"gqa-8k",       1,   32,  8, 128,  128,      1,  8192, .layers = 0},
    {"gqa-b16",     16,   32,  8, 128,  128,      1,  2048, .layers = 0},
    {"qwen-32k",     1,   14,  2,  64,   64,      1, 32768, .layers = 0},
    {"mha-4k",       1,   32, 32, 128,  128,      1,  4096, .layers = 0},
    {"mla-8k",       1,   16,  1, 576,  512,      1,  8192, .latent = true},
    {"small-256",    1,    9,  3,  64,   64,      1,   256, .layers = 30},
    {"mqa-prefill",  1,   32,  1, 128,  128,   2048,  2048, .layers = 0},
    {"gqa-prefill",  1,   32,  8, 128,  128,   2048,  2048, .layers = 0},
};
// clang-format on

int bench_case_usual_layers(const bench_case *shape) {
    if (shape->queries >= PREFILL_QUERIES) return 1;
    size_t bytes = bench_case_bytes(shape);
    return (int)wh_min(BENCH_MAX_LAYERS, wh_max(1, (ROTATION_BYTES + bytes / 2) / bytes));
}

wh_kv_shape bench_case_kv_shape(const bench_case *shape) {
    return (wh_kv_shape){shape->kv_heads, shape->head_dim, shape->value_dim, shape->type,
                         .latent = shape->latent};
}

/* Padding is no part of a float type's floor. A quantised type's scales and anchors are. */
static size_t token_bytes(const bench_case *shape) {
    size_t width = shape->head_dim + (shape->latent ? 0 : shape->value_dim), page_bytes = 0;
    if (wh_serves(shape->type, WH_FOR_TENSORS))
        return shape->kv_heads * width * wh_type_bytes(shape->type);
    wh_kv_shape kv = bench_case_kv_shape(shape);
    wh_page_bytes(&kv, &page_bytes);
    return page_bytes / WH_PAGE_TOKENS;
}

size_t bench_case_bytes(const bench_case *shape) {
    size_t seen = shape->tokens - shape->shared;
    if (shape->window) seen = wh_min(shape->tokens, (int64_t)shape->window + shape->queries - 1);
    return wh_size_mul(shape->batch * seen + shape->shared, token_bytes(shape));
}

double bench_case_operations(const bench_case *shape) {
    double window = shape->window ? shape->window : shape->tokens;
    double full = fmin(fmax(shape->tokens - window, 0), shape->queries); /* queries that fill it */
    double rising = shape->queries - full, last = shape->tokens - full;
    double mean_keys = (full * window + rising * (last - (rising - 1) / 2)) / shape->queries;
    return 2.0 * shape->batch * shape->heads * shape->queries * mean_keys *
           (shape->head_dim + shape->value_dim);
}
