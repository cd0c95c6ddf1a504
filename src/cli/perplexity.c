/* writehead perplexity: how well a model predicts a text. */
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/sizes.h"
#include "cli/runner.h"
#include "eval/score.h"

enum { DEFAULT_CONTEXT = 2048, MAX_LOGIT_BYTES = 64 << 20 };

/* The text so far in one type of cache, and what the model makes of it. */
typedef struct reading {
    cli_kv_types kv; /* a baseline that was not asked for has none */
    wh_cache *cache;
    wh_sequence *sequence;
    float *logits; /* [chunk][vocabulary] */
} reading;

typedef struct score {
    runner runner;
    char *text;
    int32_t *ids; /* [id_count] */
    size_t id_count;
    int context; /* tokens in a window */
    int chunk;   /* tokens in a pass */
    wh_pass *pass;
    int32_t *rows; /* [chunk]: 0, 1, 2... */

    reading ours, baseline;
    wh_scores sums;
    int64_t total; /* to predict */
} score;

/* Appends ids[count] in one pass, and keeps the logits after each. */
static wh_status read_chunk(const score *s, const reading *r, const int32_t *ids, int32_t count) {
    wh_batch batch = {.count = 1,
                      .sequences = &r->sequence,
                      .token_counts = &count,
                      .ids = ids,
                      .outputs = count,
                      .output_rows = s->rows,
                      .logits = r->logits,
                      .threads = s->runner.options.threads};
    return wh_model_forward(s->runner.model, s->pass, &batch);
}

static wh_status score_chunk(score *s, const int32_t *ids, int count) {
    WH_TRY(read_chunk(s, &s->ours, ids, count));
    if (s->baseline.cache) WH_TRY(read_chunk(s, &s->baseline, ids, count));
    wh_predictions p = {count, s->runner.info->vocabulary, ids + 1, s->ours.logits,
                        s->baseline.logits};
    return wh_score_predictions(&p, s->runner.options.threads, &s->sums);
}

/* Predicts each token of ids[count] but the first, from those before it. */
static wh_status score_window(score *s, const int32_t *ids, int count) {
    WH_TRY(wh_sequence_truncate(s->ours.sequence, 0));
    if (s->baseline.cache) WH_TRY(wh_sequence_truncate(s->baseline.sequence, 0));
    for (int done = 0; done < count - 1; done += s->chunk) {
        WH_TRY(score_chunk(s, ids + done, (int)wh_min(s->chunk, count - 1 - done)));
        char detail[32];
        snprintf(detail, sizeof detail, "perplexity %.6g",
                 exp(s->sums.loss / (double)s->sums.tokens));
        progress_show(&s->runner.progress, "scoring", s->sums.tokens, s->total, detail);
    }
    return WH_OK;
}

static wh_status open_reading(const score *s, int max_tokens, reading *r) {
    WH_TRY(wh_model_create_cache(s->runner.model, r->kv.keys, r->kv.values, max_tokens, &r->cache));
    WH_TRY(wh_sequence_create(r->cache, &r->sequence));
    r->logits = wh_calloc(s->chunk, s->runner.info->vocabulary * sizeof(float), "the logits");
    return r->logits ? WH_OK : WH_NO_MEMORY;
}

static wh_status load(score *s) {
    runner *r = &s->runner;
    int longest = (int)wh_min(s->context, (int64_t)s->id_count);
    int64_t row_bytes = r->info->vocabulary * (s->baseline.kv.keys ? 2L : 1L) * (int)sizeof(float);
    int64_t logit_rows = wh_max(1, MAX_LOGIT_BYTES / row_bytes);
    s->chunk = (int)wh_min(wh_min(r->options.prefill_chunk, longest), logit_rows);
    WH_TRY(runner_load(r));
    s->ours.kv = r->options.kv;
    WH_TRY(open_reading(s, longest, &s->ours));
    if (s->baseline.kv.keys) WH_TRY(open_reading(s, longest, &s->baseline));
    s->rows = wh_calloc(s->chunk, sizeof *s->rows, "the logits");
    if (!s->rows) return WH_NO_MEMORY;
    for (int row = 0; row < s->chunk; row++) s->rows[row] = row;
    return wh_pass_create(&s->pass);
}

static wh_status score_file(score *s, const runner_options *options, const char *path) {
    WH_TRY(text_file_read(path, &s->text));
    WH_TRY(runner_open(&s->runner, options));
    WH_TRY(runner_encode(&s->runner, s->text, path, &s->ids, &s->id_count));
    int64_t count = (int64_t)s->id_count;
    if (count < 2) return WH_FAIL(WH_INVALID, "%s is too short: it must have 2 tokens", path);
    s->context = options->context;
    if (!s->context) s->context = (int)wh_max(2, wh_min(DEFAULT_CONTEXT, s->runner.info->context));
    s->total = count - wh_ceil_div(count, s->context);
    WH_TRY(load(s));
    for (int64_t start = 0; start < count; start += s->context)
        WH_TRY(score_window(s, s->ids + start, (int)wh_min(s->context, count - start)));
    return WH_OK;
}

static void close_reading(reading *r) {
    free(r->logits);
    wh_cache_destroy(r->cache);
}

static void close_score(score *s) {
    close_reading(&s->ours);
    close_reading(&s->baseline);
    wh_pass_destroy(s->pass);
    free(s->rows);
    free(s->ids);
    free(s->text);
    runner_close(&s->runner);
}

static double bytes_ratio(const score *s) {
    return (double)wh_cache_get_usage(s->ours.cache).total_bytes /
           (double)wh_cache_get_usage(s->baseline.cache).total_bytes;
}

static wh_status print_json(const score *s) {
    double tokens = (double)s->sums.tokens;
    /* clang-format off */
    json_t *result = json_pack("{sf sI sI si ss}",
        "perplexity", exp(s->sums.loss / tokens),
        "tokens", (json_int_t)s->sums.tokens,
        "file_tokens", (json_int_t)s->id_count,
        "context", s->context,
        "kv", cli_format_kv_types(s->ours.kv).text);
    if (s->baseline.cache && json_object_update_new(result, json_pack("{ss sf sf sf}",
        "baseline_kv", cli_format_kv_types(s->baseline.kv).text,
        "baseline_perplexity", exp(s->sums.reference_loss / tokens),
        "kl", s->sums.divergence / tokens,
        "bytes_ratio", bytes_ratio(s))) != 0) {
        json_decref(result);
        result = NULL;
    }
    /* clang-format on */
    return cli_print_json(result);
}

static wh_status print_text(const score *s) {
    double tokens = (double)s->sums.tokens;
    printf("perplexity %.4f over %lld tokens, in windows of %d\n", exp(s->sums.loss / tokens),
           (long long)s->sums.tokens, s->context);
    if (s->baseline.cache)
        printf("%s against %s: perplexity %+.2f%% from %.4f, mean KL %.3g, %.1f%% of the bytes\n",
               cli_format_kv_types(s->ours.kv).text, cli_format_kv_types(s->baseline.kv).text,
               100 * expm1((s->sums.loss - s->sums.reference_loss) / tokens),
               exp(s->sums.reference_loss / tokens), s->sums.divergence / tokens,
               100 * bytes_ratio(s));
    return WH_OK;
}

int cli_perplexity(int argc, const char **argv) {
    runner_options options = {0};
    const char *path = NULL;
    score s = {0};
    bool json = false;
    cli_syntax syntax = {
        .about = "Measures how well a model predicts a UTF-8 text; lower is better. The text is\n"
                 "cut into windows that do not overlap, and each token but a window's first is\n"
                 "scored. MODEL is a folder or a Hugging Face name; a FILE of - is standard input.",
        .example = "writehead perplexity gpt2 README.md --context 512",
        .operands = {{"MODEL", &options.model}, {"FILE", &path}},
        .options =
            {
                {"context", "N", "tokens in a window (default: the model's context, up to 2048)",
                 .integer = &options.context, .low = 2, .high = WH_MAX_TOKENS},
                runner_weights_option(&options),
                runner_kv_option(&options),
                {"baseline-kv", "TYPE", "also run a cache of this type, and compare --kv with it",
                 .kv_types = &s.baseline.kv},
                runner_chunk_option(&options),
                cli_threads_option(&options.threads),
                cli_json_option(&json),
            },
    };
    int code;
    if (!cli_parse(&syntax, argc, argv, &code)) return code;

    wh_status status = score_file(&s, &options, path);
    if (status == WH_OK) status = json ? print_json(&s) : print_text(&s);
    close_score(&s);
    return cli_finish(status);
}
