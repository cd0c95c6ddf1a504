/* Fills a benchmark case's tensors and cache, times attention over them and checks a row. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/median.h"
#include "base/memory.h"
#include "benchmark/benchmark.h"
#include "formats/formats.h"
#include "writehead/attention.h"

/* Tensors repeat a random pattern, which is far quicker than drawing every value. Its length is
 * prime, so that rows of any width differ from their neighbours. */
enum { PATTERN = 8191 };

#define GIB (1024.0 * 1024 * 1024)

/* Row-major [blocks][heads][tokens][dim]. */
typedef struct array {
    char *data;
    size_t bytes;
    int heads, tokens, dim;
    wh_type type;
} array;

typedef struct attention_workload {
    bench_case shape;
    wh_attention_desc desc;
    array q, out; /* a block for each sequence */
    array k, v;   /* plain: a block for each layer and sequence; paged: one, which all pages copy */

    /* NULL if plain */
    wh_cache *cache;
    wh_sequence **sequences; /* [batch] */
    wh_plan *plan;
} attention_workload;

/* ---- Arrays ---- */

static array array_shaped(size_t blocks, int heads, int tokens, int dim, wh_type type) {
    size_t block_bytes = (size_t)heads * tokens * dim * wh_type_bytes(type);
    return (array){NULL, wh_size_mul(blocks, block_bytes), heads, tokens, dim, type};
}

/* Allocates the array and fills it uniformly from [-1, 1). */
static wh_status array_fill(array *a, unsigned short seed) {
    a->data = wh_map(a->bytes, "the benchmark's tensors");
    if (!a->data) return WH_NO_MEMORY;
    unsigned short state[3] = {seed, seed, seed};
    float values[PATTERN], pattern[PATTERN];
    for (int i = 0; i < PATTERN; i++) values[i] = (float)(2 * erand48(state) - 1);
    WH_TRY(wh_convert(pattern, a->type, values, WH_F32, PATTERN));
    size_t step = (size_t)PATTERN * wh_type_bytes(a->type);
    for (size_t at = 0; at < a->bytes; at += step)
        memcpy(a->data + at, pattern, wh_min(step, a->bytes - at));
    return WH_OK;
}

static wh_tensor array_tensor(const array *a, int64_t first_block) {
    int64_t head = (int64_t)a->tokens * a->dim, block = a->heads * head;
    return (wh_tensor){a->data + first_block * block * wh_type_bytes(a->type), a->type,
                       .batch_stride = block, .token_stride = a->dim, .head_stride = head};
}

/* Reads the row that is `back` rows before the array's last. */
static void array_row(const array *a, int back, float *row) {
    size_t row_bytes = (size_t)a->dim * wh_type_bytes(a->type);
    wh_convert(row, WH_F32, a->data + a->bytes - (back + 1) * row_bytes, a->type, a->dim);
}

static const array *values_of(const attention_workload *w) {
    return w->shape.latent ? &w->k : &w->v;
}

/* ---- Memory ---- */

static wh_cache_desc cache_desc(const bench_case *shape) {
    return (wh_cache_desc){
        .layers = shape->layers,
        .shape = bench_case_kv_shape(shape),
        .max_tokens = shape->batch * wh_round_up(shape->tokens, WH_PAGE_TOKENS) -
                      (shape->batch - 1L) * (shape->shared & -WH_PAGE_TOKENS),
    };
}

static wh_status check_memory(const attention_workload *w, bool plain) {
    double needed = (double)w->q.bytes + (double)w->out.bytes + (double)w->k.bytes + w->v.bytes;
    if (!plain) {
        wh_cache_desc desc = cache_desc(&w->shape);
        size_t page_bytes;
        WH_TRY(wh_page_bytes(&desc.shape, &page_bytes));
        needed += (double)desc.max_tokens / WH_PAGE_TOKENS * desc.layers * page_bytes;
    }
    double available = (double)wh_available_memory();
    if (needed <= 0.9 * available) return WH_OK;
    return WH_FAIL(WH_NO_MEMORY,
                   "this shape needs %.1f GiB of memory, over 90%% of the %.1f GiB available",
                   needed / GIB, available / GIB);
}

/* ---- The workload ---- */

static wh_status append(const attention_workload *w, wh_sequence *sequence, int begin, int end) {
    wh_new_tokens tokens = {.tokens = end - begin,
                            .k = array_tensor(&w->k, 0),
                            .v = array_tensor(values_of(w), 0),
                            .threads = w->desc.threads};
    int64_t skipped = (int64_t)begin * wh_type_bytes(w->k.type);
    tokens.k.data = (char *)tokens.k.data + skipped * tokens.k.token_stride;
    tokens.v.data = (char *)tokens.v.data + skipped * tokens.v.token_stride;
    for (int layer = 0; layer < w->shape.layers; layer++)
        WH_TRY(wh_cache_append(&sequence, layer, &tokens));
    return WH_OK;
}

static wh_status fill_cache(attention_workload *w) {
    const bench_case *shape = &w->shape;
    wh_cache_desc desc = cache_desc(shape);
    WH_TRY(wh_cache_create(&desc, &w->cache));
    w->sequences = wh_calloc(shape->batch, sizeof(wh_sequence *), "the benchmark's sequences");
    if (!w->sequences) return WH_NO_MEMORY;
    WH_TRY(wh_sequence_create(w->cache, &w->sequences[0]));
    WH_TRY(append(w, w->sequences[0], 0, shape->shared));
    for (int b = 1; b < shape->batch; b++)
        WH_TRY(wh_sequence_fork(w->sequences[0], &w->sequences[b]));
    for (int b = 0; b < shape->batch; b++)
        WH_TRY(append(w, w->sequences[b], shape->shared, shape->tokens));
    return WH_OK;
}

static wh_status fill(attention_workload *w, bool plain) {
    WH_TRY(check_memory(w, plain));
    WH_TRY(array_fill(&w->q, 1));
    WH_TRY(array_fill(&w->k, 2));
    if (!w->shape.latent) WH_TRY(array_fill(&w->v, 3));
    WH_TRY(array_fill(&w->out, 4));
    if (plain) return WH_OK;
    WH_TRY(fill_cache(w));
    WH_TRY(wh_plan_create(&w->plan));
    return wh_plan_prepare(w->plan, &w->desc, &(wh_kv){.sequences = w->sequences});
}

static attention_workload describe(const bench_case *shape, const bench_method *method) {
    size_t kv_blocks = method->plain ? (size_t)shape->layers * shape->batch : 1;
    wh_type type = wh_serves(shape->type, WH_FOR_TENSORS) ? shape->type : WH_BF16;
    return (attention_workload){
        .shape = *shape,
        .desc = {shape->batch, shape->heads, shape->kv_heads, shape->head_dim, shape->value_dim,
                 .queries = shape->queries, .keys = shape->tokens, .causal = true,
                 .window = shape->window, .threads = method->threads},
        .q = array_shaped(shape->batch, shape->heads, shape->queries, shape->head_dim, type),
        .out = array_shaped(shape->batch, shape->heads, shape->queries, shape->value_dim, type),
        .k = array_shaped(kv_blocks, shape->kv_heads, shape->tokens, shape->head_dim, type),
        .v = array_shaped(shape->latent ? 0 : kv_blocks, shape->kv_heads, shape->tokens,
                          shape->value_dim, type),
    };
}

static void release(attention_workload *w) {
    wh_plan_destroy(w->plan);
    wh_cache_destroy(w->cache);
    free(w->sequences);
    wh_unmap(w->q.data, w->q.bytes);
    wh_unmap(w->k.data, w->k.bytes);
    wh_unmap(w->v.data, w->v.bytes);
    wh_unmap(w->out.data, w->out.bytes);
}

/* Attention over each layer in turn. */
static wh_status run(attention_workload *w) {
    wh_tensor q = array_tensor(&w->q, 0), out = array_tensor(&w->out, 0);
    for (int layer = 0; layer < w->shape.layers; layer++) {
        if (w->plan) {
            wh_kv kv = {.sequences = w->sequences, .layer = layer};
            WH_TRY(wh_plan_run(w->plan, &q, &kv, &out, NULL));
        } else {
            int64_t block = (int64_t)layer * w->shape.batch;
            wh_kv kv = {.k = array_tensor(&w->k, block), .v = array_tensor(values_of(w), block)};
            WH_TRY(wh_attention(&w->desc, &q, &kv, &out, NULL));
        }
    }
    return WH_OK;
}

/* The last query sees the last `tokens` rows of k and v. Its scores are too small to overflow. */
static double last_row_error(const attention_workload *w) {
    float query[WH_MAX_DIM], row[WH_MAX_DIM];
    double weighted[WH_MAX_DIM] = {0}, total = 0;
    array_row(&w->q, 0, query);
    for (int t = 0; t < w->shape.tokens && (!w->shape.window || t < w->shape.window); t++) {
        double score = 0;
        array_row(&w->k, t, row);
        for (int d = 0; d < w->k.dim; d++) score += (double)query[d] * row[d];
        double weight = exp(score / sqrt(w->k.dim));
        total += weight;
        array_row(values_of(w), t, row);
        for (int d = 0; d < w->v.dim; d++) weighted[d] += weight * row[d];
    }
    double error = 0, norm = 0;
    array_row(&w->out, 0, row);
    for (int d = 0; d < w->v.dim; d++) {
        error += pow(row[d] - weighted[d] / total, 2);
        norm += pow(weighted[d] / total, 2);
    }
    return sqrt(error / norm);
}

/* ---- Timing ---- */

enum { MIN_PASSES = 3, MAX_PASSES = 1 << 20 };

#define WARM_UP_SHARE 0.25 /* of the timed seconds */

/* Runs at least min_passes, for at least this long, and notes the seconds that each took. */
static wh_status time_passes(attention_workload *w, double seconds, int min_passes,
                             double times[MAX_PASSES], int *passes) {
    double start = wh_seconds(), deadline = start + seconds;
    for (*passes = 0; *passes < min_passes || (start < deadline && *passes < MAX_PASSES);) {
        WH_TRY(run(w));
        double end = wh_seconds();
        times[(*passes)++] = end - start;
        start = end;
    }
    return WH_OK;
}

static wh_status measure_floor(const bench_case *shape, int threads, bench_result *result) {
    size_t bytes = bench_case_bytes(shape);
    WH_TRY(floor_bandwidth(bytes * shape->layers, threads, &result->bytes_per_second));
    WH_TRY(floor_arithmetic(shape->type, WH_FOR_KEYS, threads, &result->operations_per_second));
    double reading = (double)bytes / result->bytes_per_second;
    double arithmetic = bench_case_operations(shape) / result->operations_per_second;
    result->floor_microseconds = 1e6 * fmax(reading, arithmetic);
    result->memory_binds = reading >= arithmetic;
    return WH_OK;
}

wh_status bench_attention(const bench_case *shape, const bench_method *method,
                          bench_result *result) {
    attention_workload w = describe(shape, method);
    double *times = wh_calloc(MAX_PASSES, sizeof *times, "the benchmark's times");
    int *passes = &result->passes;
    wh_status status = times ? fill(&w, method->plain) : WH_NO_MEMORY;
    if (!status) status = time_passes(&w, WARM_UP_SHARE * method->seconds, 1, times, passes);
    if (!status) status = time_passes(&w, method->seconds, MIN_PASSES, times, passes);
    if (!status) {
        result->microseconds = 1e6 * wh_median(times, *passes) / shape->layers;
        result->relative_error = last_row_error(&w);
    }
    release(&w);
    free(times);
    return status == WH_OK ? measure_floor(shape, method->threads, result) : status;
}
