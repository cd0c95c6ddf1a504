/* Runs a model's forward passes and nothing else: no tokenizer, no sampling and no prefix hits. */
#include <math.h>

#include "base/clock.h"
#include "base/median.h"
#include "base/memory.h"
#include "base/sizes.h"
#include "benchmark/benchmark.h"
#include "model/model.h"

enum { MAX_RUNS = 1000, WARM_UP_TOKENS = 16 };

/* Beyond the CPU's caches, a larger block reads no slower. */
#define MAX_PROBE_BYTES 0x1p30

typedef struct model_workload {
    const bench_model_case *c;
    int batch, chunk, vocabulary;
    wh_cache *cache;
    wh_pass *pass;
    wh_arena arena;
    wh_sequence **sequences;       /* [batch] */
    int32_t *counts, *output_rows; /* [batch] */
    int32_t *ids;                  /* [the larger of batch and chunk] */
    float *logits;                 /* [batch][vocabulary] */
    uint64_t random;
} model_workload;

static int chunk_of(const bench_model_case *c) {
    return (int)wh_max(1, wh_min(c->prefill_chunk, c->tokens));
}

wh_status bench_model_size(bench_model_case *c) {
    const wh_model_info *info = &c->model->info;
    wh_cache_size size, midway;
    WH_TRY(wh_model_describe_cache(c->model, c->kv_type, c->kv_value_type, &c->cache));
    WH_TRY(wh_cache_measure(&c->cache, c->tokens + c->decode, chunk_of(c), &size));
    WH_TRY(wh_cache_measure(&c->cache, c->tokens + (c->decode + 1) / 2, chunk_of(c), &midway));
    c->step_bytes = wh_parameters_active(&c->model->weights->matrix_bytes, c->batch) +
                    (double)midway.exact_bytes * c->batch;
    c->step_operations = 2 * wh_parameters_active(&c->model->config.parameters, 1) * c->batch;
    c->memory_bytes = ((double)size.peak_bytes + info->vocabulary * 4.0) * c->batch;
    c->cache.max_tokens = size.max_tokens * c->batch;
    c->cache.max_window_tokens = size.max_window_tokens * c->batch;
    return WH_OK;
}

static wh_status allocate(model_workload *w) {
    const char *what = "the benchmark's batch";
    WH_TRY(wh_cache_create(&w->c->cache, &w->cache));
    WH_TRY(wh_pass_create(&w->pass));
    w->sequences = wh_arena_take(&w->arena, w->batch * sizeof(wh_sequence *), what);
    w->counts = wh_arena_take(&w->arena, w->batch * sizeof *w->counts, what);
    w->output_rows = wh_arena_take(&w->arena, w->batch * sizeof *w->output_rows, what);
    w->ids = wh_arena_take(&w->arena, wh_max(w->batch, w->chunk) * sizeof *w->ids, what);
    w->logits = wh_arena_take(&w->arena, w->batch * sizeof *w->logits * w->vocabulary, what);
    if (!w->sequences || !w->counts || !w->output_rows || !w->ids || !w->logits)
        return WH_NO_MEMORY;
    for (int b = 0; b < w->batch; b++) WH_TRY(wh_sequence_create(w->cache, &w->sequences[b]));
    return WH_OK;
}

/* One pass, of `tokens` random ones for each of `count` sequences from `first` on. */
static wh_status feed(model_workload *w, int first, int count, int tokens, bool wants_logits) {
    for (int i = 0; i < count * tokens; i++) {
        w->random = w->random * 6364136223846793005U + 1;
        w->ids[i] = (int32_t)((w->random >> 33) % w->vocabulary);
    }
    for (int b = 0; b < count; b++) {
        w->counts[b] = tokens;
        w->output_rows[b] = (b + 1) * tokens - 1;
    }
    wh_batch batch = {.count = count,
                      .sequences = w->sequences + first,
                      .token_counts = w->counts,
                      .ids = w->ids,
                      .outputs = wants_logits ? count : 0,
                      .output_rows = w->output_rows,
                      .logits = w->logits,
                      .threads = w->c->threads};
    return wh_model_forward(w->c->model, w->pass, &batch);
}

/* Each sequence is prefilled alone, and then they are decoded together. */
static wh_status run(model_workload *w, int tokens, int decode, double *prefill_speed,
                     double *decode_speed) {
    for (int b = 0; b < w->batch; b++) WH_TRY(wh_sequence_truncate(w->sequences[b], 0));
    double start = wh_seconds();
    for (int b = 0; b < w->batch; b++)
        for (int left = tokens; left > 0; left -= w->chunk)
            WH_TRY(feed(w, b, 1, (int)wh_min(left, w->chunk), left <= w->chunk));
    double prefilled = wh_seconds();
    for (int step = 0; step < decode; step++) WH_TRY(feed(w, 0, w->batch, 1, true));
    *prefill_speed = tokens ? (double)w->batch * tokens / (prefilled - start) : 0;
    *decode_speed = decode ? (double)w->batch * decode / (wh_seconds() - prefilled) : 0;
    return WH_OK;
}

/* The system provides the cache's memory at its first use, which is not what is timed. */
static wh_status warm_up(model_workload *w, int length) {
    static float zeros[WH_MAX_DIM];
    wh_tensor same = {zeros, WH_F32, WH_BROADCAST, WH_BROADCAST, WH_BROADCAST};
    WH_TRY(feed(w, 0, 1, (int)wh_min(w->chunk, WARM_UP_TOKENS), true));
    WH_TRY(wh_sequence_truncate(w->sequences[0], 0));
    for (int b = 0; b < w->batch; b++) {
        for (int left = length; left > 0; left -= w->chunk) {
            wh_new_tokens tokens = {.tokens = (int)wh_min(left, w->chunk),
                                    .k = same,
                                    .v = same,
                                    .threads = w->c->threads};
            for (int layer = 0; layer < w->c->cache.layers; layer++)
                WH_TRY(wh_cache_append(&w->sequences[b], layer, &tokens));
        }
    }
    return WH_OK;
}

static wh_status time_runs(model_workload *w, bench_model_case *c) {
    double prefills[MAX_RUNS], decodes[MAX_RUNS];
    WH_TRY(warm_up(w, c->tokens + c->decode));
    double deadline = wh_seconds() + c->seconds;
    for (c->runs = 0; c->runs == 0 || (c->runs < MAX_RUNS && wh_seconds() < deadline); c->runs++)
        WH_TRY(run(w, c->tokens, c->decode, &prefills[c->runs], &decodes[c->runs]));
    c->prefill_speed = wh_median(prefills, c->runs);
    c->decode_speed = wh_median(decodes, c->runs);
    return WH_OK;
}

wh_status bench_model_time(bench_model_case *c) {
    model_workload w = {c, c->batch, chunk_of(c), c->model->info.vocabulary};
    wh_status status = allocate(&w);
    if (status == WH_OK) status = time_runs(&w, c);
    wh_cache_destroy(w.cache);
    wh_pass_destroy(w.pass);
    wh_arena_free(&w.arena);
    WH_TRY(status);
    double bytes = fmin(fmin(c->step_bytes, MAX_PROBE_BYTES), (double)wh_available_memory() / 2);
    WH_TRY(floor_bandwidth((size_t)bytes, c->threads, &c->bytes_per_second));
    WH_TRY(floor_arithmetic(c->model->info.weight_type, WH_FOR_WEIGHTS, c->threads,
                            &c->operations_per_second));
    c->memory_bound = c->batch * c->bytes_per_second / c->step_bytes;
    c->arithmetic_bound = c->batch * c->operations_per_second / c->step_operations;
    return WH_OK;
}
