/* Runs a model's forward passes and nothing else: no tokenizer, no sampling and no prefix hits. */
#include "cli/bench_model_measure.h"

#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/median.h"
#include "base/memory.h"
#include "base/sizes.h"
#include "cli/floor.h"
#include "model/model.h"

enum { MAX_RUNS = 1000, WARM_UP_TOKENS = 16 };

/* Beyond the CPU's caches, a larger block reads no slower. */
#define MAX_PROBE_BYTES 0x1p30

typedef struct workload {
    const runner *runner;
    int batch, chunk;
    wh_cache *cache;
    wh_pass *pass;
    wh_sequence **sequences;       /* [batch] */
    int32_t *counts, *output_rows; /* [batch] */
    int32_t *ids;                  /* [the larger of batch and chunk] */
    float *logits;                 /* [batch][vocabulary] */
    uint64_t random;
} workload;

/* Also finds the bytes that a step reads, half-way through the decoding. */
static wh_status create_cache(workload *w, bench_model_case *c) {
    const runner *r = w->runner;
    wh_cache_desc desc;
    wh_cache_size size, midway;
    WH_TRY(wh_model_describe_cache(r->model, r->options.kv.keys, r->options.kv.values, &desc));
    WH_TRY(wh_cache_measure(&desc, c->tokens + c->decode, w->chunk, &size));
    WH_TRY(wh_cache_measure(&desc, c->tokens + (c->decode + 1) / 2, w->chunk, &midway));
    size_t weights = (size_t)wh_parameters_active(&r->model->architecture.parameters, c->batch);
    c->step_bytes = (double)wh_weight_bytes(r->info->weight_type, weights) +
                    (double)midway.exact_bytes * c->batch;

    double needed = ((double)size.peak_bytes + r->info->vocabulary * 4.0) * c->batch;
    double available = (double)wh_available_memory();
    if (needed > available)
        return WH_FAIL(WH_NO_MEMORY,
                       "the cache and the logits need %s, but only %s is available; lower --batch "
                       "or --tokens",
                       cli_format_size(needed).text, cli_format_size(available).text);
    desc.max_tokens = size.max_tokens * c->batch;
    desc.max_window_tokens = size.max_window_tokens * c->batch;
    return wh_cache_create(&desc, &w->cache);
}

/* w gives the runner. */
static wh_status create_workload(workload *w, bench_model_case *c) {
    const char *what = "the benchmark's batch";
    w->batch = c->batch;
    w->chunk = (int)wh_max(1, wh_min(w->runner->options.prefill_chunk, c->tokens));
    WH_TRY(create_cache(w, c));
    WH_TRY(wh_pass_create(&w->pass));
    w->sequences = wh_calloc(w->batch, sizeof(wh_sequence *), what);
    w->counts = wh_calloc(w->batch, sizeof *w->counts, what);
    w->output_rows = wh_calloc(w->batch, sizeof *w->output_rows, what);
    w->ids = wh_calloc(wh_max(w->batch, w->chunk), sizeof *w->ids, what);
    w->logits = wh_calloc(w->batch, w->runner->info->vocabulary * sizeof *w->logits, what);
    if (!w->sequences || !w->counts || !w->output_rows || !w->ids || !w->logits)
        return WH_NO_MEMORY;
    for (int b = 0; b < w->batch; b++) WH_TRY(wh_sequence_create(w->cache, &w->sequences[b]));
    return WH_OK;
}

static void destroy_workload(workload *w) {
    wh_cache_destroy(w->cache);
    wh_pass_destroy(w->pass);
    free(w->sequences);
    free(w->counts);
    free(w->output_rows);
    free(w->ids);
    free(w->logits);
}

/* One pass, of `tokens` random ones for each of `count` sequences from `first` on. */
static wh_status feed(workload *w, int first, int count, int tokens, bool wants_logits) {
    for (int i = 0; i < count * tokens; i++) {
        w->random = w->random * 6364136223846793005U + 1;
        w->ids[i] = (int32_t)((w->random >> 33) % w->runner->info->vocabulary);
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
                      .threads = w->runner->options.threads};
    return wh_model_forward(w->runner->model, w->pass, &batch);
}

/* Each sequence is prefilled alone, and then they are decoded together. */
static wh_status run(workload *w, int tokens, int decode, double *prefill_speed,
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
static wh_status warm_up(workload *w, int length) {
    static float zeros[WH_MAX_DIM];
    wh_tensor same = {zeros, WH_F32, WH_BROADCAST, WH_BROADCAST, WH_BROADCAST};
    WH_TRY(feed(w, 0, 1, (int)wh_min(w->chunk, WARM_UP_TOKENS), true));
    WH_TRY(wh_sequence_truncate(w->sequences[0], 0));
    for (int b = 0; b < w->batch; b++) {
        for (int left = length; left > 0; left -= w->chunk) {
            wh_new_tokens tokens = {.tokens = (int)wh_min(left, w->chunk),
                                    .k = same,
                                    .v = same,
                                    .threads = w->runner->options.threads};
            for (int layer = 0; layer < w->runner->info->layers; layer++)
                WH_TRY(wh_cache_append(&w->sequences[b], layer, &tokens));
        }
    }
    return WH_OK;
}

static wh_status time_runs(workload *w, bench_model_case *c) {
    double prefills[MAX_RUNS], decodes[MAX_RUNS];
    WH_TRY(warm_up(w, c->tokens + c->decode));
    double deadline = wh_seconds() + c->seconds;
    for (c->runs = 0; c->runs == 0 || (c->runs < MAX_RUNS && wh_seconds() < deadline); c->runs++)
        WH_TRY(run(w, c->tokens, c->decode, &prefills[c->runs], &decodes[c->runs]));
    c->prefill_speed = wh_median(prefills, c->runs);
    c->decode_speed = wh_median(decodes, c->runs);
    return WH_OK;
}

wh_status bench_model_measure(const runner *r, bench_model_case *c) {
    workload w = {r};
    wh_status status = create_workload(&w, c);
    if (status == WH_OK) status = time_runs(&w, c);
    destroy_workload(&w);
    WH_TRY(status);
    double bytes = fmin(fmin(c->step_bytes, MAX_PROBE_BYTES), (double)wh_available_memory() / 2);
    WH_TRY(floor_bandwidth((size_t)bytes, r->options.threads, &c->bytes_per_second));
    c->decode_bound = c->batch * c->bytes_per_second / c->step_bytes;
    return WH_OK;
}
