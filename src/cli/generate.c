/* writehead generate: continues a prompt. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "base/memory.h"
#include "base/sizes.h"
#include "cli/commands.h"
#include "cli/prompt_snapshot.h"
#include "cli/runner.h"
#include "engine/sampler.h"

typedef struct request {
    runner_options runner;
    const char *prompt, *prompt_file, *snapshot;
    int max_tokens, top_k;
    double temperature, top_p;
    int64_t seed;
    bool ignore_eos, json;
} request;

typedef struct generation {
    runner runner;
    const int32_t *prompt; /* [prompt_count] */
    int prompt_count;
    prompt_snapshot snapshot;
    int reused;    /* the prompt's tokens that came from the snapshot */
    int limit;     /* the most tokens to generate */
    bool *allowed; /* [vocabulary]: the ids that the tokenizer has */
    wh_sampler *sampler;
    wh_decoder *decoder;

    json_t *tokens, *logprobs;
    FILE *output; /* stdout, or with --json a stream into text[text_bytes] */
    char *text;
    size_t text_bytes;
    const char *finish_reason;
    double prefill_seconds, decode_seconds;
} generation;

/* ---- Setting up ---- */

static wh_status read_prompt(generation *g, const request *q) {
    runner *r = &g->runner;
    WH_TRY(runner_open(r, &q->runner, q->prompt, q->prompt_file));
    if (r->id_count > (size_t)r->info->context)
        return WH_FAIL(WH_INVALID, "the prompt has %zu tokens, but the model's context is %d",
                       r->id_count, r->info->context);
    if (r->id_count == 0 && r->info->start_id < 0)
        return WH_FAIL(WH_INVALID, "the prompt is empty, and the model has no bos_token_id");
    g->prompt = r->id_count ? r->ids : &r->info->start_id;
    g->prompt_count = r->id_count ? (int)r->id_count : 1;

    g->limit = (int)wh_min(q->max_tokens, r->info->context - g->prompt_count);
    g->finish_reason = g->limit < q->max_tokens ? "context" : "length";
    g->snapshot =
        (prompt_snapshot){.path = q->snapshot, .prompt = g->prompt, .count = g->prompt_count};
    return prompt_snapshot_open(&g->snapshot);
}

static wh_status create_sampler(generation *g, const request *q) {
    int vocabulary = g->runner.info->vocabulary;
    g->allowed = wh_calloc(vocabulary, sizeof *g->allowed, "the vocabulary");
    if (!g->allowed) return WH_NO_MEMORY;
    size_t length;
    for (int32_t id = 0; id < vocabulary; id++)
        g->allowed[id] = wh_tokenizer_bytes(g->runner.tokenizer, id, &length) != NULL;
    wh_sampler_desc desc = {
        .vocabulary = vocabulary,
        .allowed = g->allowed,
        .temperature = q->temperature,
        .top_k = q->top_p == 0 ? 1 : q->top_k, /* the sampler reads a top_p of 0 as "no limit" */
        .top_p = q->top_p,
        .seed = (uint64_t)q->seed,
    };
    return wh_sampler_create(&desc, &g->sampler);
}

static wh_status create_output(generation *g, const request *q) {
    g->tokens = json_array();
    g->logprobs = json_array();
    g->output = q->json ? open_memstream(&g->text, &g->text_bytes) : stdout;
    if (!g->tokens || !g->logprobs || !g->output)
        return WH_FAIL(WH_NO_MEMORY, "out of memory for the result");
    return wh_decoder_create(g->runner.tokenizer, &g->decoder);
}

static void close_generation(generation *g) {
    if (g->output && g->output != stdout) fclose(g->output);
    free(g->text);
    json_decref(g->tokens);
    json_decref(g->logprobs);
    wh_decoder_destroy(g->decoder);
    wh_sampler_destroy(g->sampler);
    free(g->allowed);
    wh_snapshot_destroy(g->snapshot.saved);
    runner_close(&g->runner);
}

/* ---- Generating ---- */

static wh_status write_text(generation *g, const char *text, size_t length) {
    if (fwrite(text, 1, length, g->output) == length && fflush(g->output) == 0) return WH_OK;
    return WH_FAIL(WH_IO, "cannot write the text: %s", strerror(errno));
}

static wh_status prefill(generation *g) {
    WH_TRY(prompt_snapshot_restore(&g->snapshot, &g->runner));
    g->reused = wh_sequence_length(g->runner.state.sequence);
    double start = cli_seconds();
    for (int done = g->reused, count; done < g->prompt_count; done += count) {
        count = (int)wh_min(g->runner.options.prefill_chunk, g->prompt_count - done);
        WH_TRY(runner_feed(&g->runner, g->prompt + done, count, done + count == g->prompt_count));
    }
    g->prefill_seconds = cli_seconds() - start;
    return prompt_snapshot_save(&g->snapshot, &g->runner);
}

/* Chooses a token from the latest logits and records it. */
static wh_status pick(generation *g, int32_t *id) {
    double logprob;
    wh_status status = wh_sampler_pick(g->sampler, g->runner.state.logits, id);
    if (status != WH_OK) return WH_FAIL(status, "%s; " RUNNER_NOT_FINITE, wh_last_error());
    WH_TRY(runner_logprob(&g->runner, g->runner.state.logits, *id, &logprob));
    if (json_array_append_new(g->tokens, json_integer(*id)) != 0 ||
        json_array_append_new(g->logprobs, json_real(logprob)) != 0)
        return WH_FAIL(WH_NO_MEMORY, "out of memory for the result");
    return WH_OK;
}

static bool is_stop(const wh_model_info *info, int32_t id) {
    for (int i = 0; i < info->stop_count; i++)
        if (info->stop_ids[i] == id) return true;
    return false;
}

static wh_status decode(generation *g, const request *q) {
    const char *text;
    size_t length;
    int32_t id = 0;
    for (int made = 0; made < g->limit; made++) {
        double start = cli_seconds();
        if (made > 0) WH_TRY(runner_feed(&g->runner, &id, 1, 1));
        WH_TRY(pick(g, &id));
        if (made > 0) g->decode_seconds += cli_seconds() - start;
        if (!q->ignore_eos && is_stop(g->runner.info, id)) {
            g->finish_reason = "stop";
            break;
        }
        WH_TRY(wh_decoder_push(g->decoder, id, &text, &length));
        WH_TRY(write_text(g, text, length));
    }
    wh_decoder_finish(g->decoder, &text, &length);
    return write_text(g, text, length);
}

/* ---- Reporting ---- */

static size_t cache_bytes(const generation *g) {
    return wh_cache_get_usage(g->runner.state.cache).live_bytes;
}

static wh_status print_json(const generation *g, const request *q) {
    json_t *prompt = json_array();
    for (int i = 0; i < g->prompt_count; i++)
        json_array_append_new(prompt, json_integer(g->prompt[i]));
    const runner *r = &g->runner;
    /* clang-format off */
    return cli_print_json(json_pack("{so si sO sO ss% ss sI ss ss sI sI sf sf}",
        "prompt_tokens", prompt,
        "reused_tokens", g->reused,
        "tokens", g->tokens,
        "logprobs", g->logprobs,
        "text", g->text, g->text_bytes,
        "finish_reason", g->finish_reason,
        "seed", (json_int_t)q->seed,
        "weights", wh_type_name(r->info->weight_type),
        "kv", cli_format_kv_types(r->options.kv).text,
        "weight_bytes", (json_int_t)r->info->weight_bytes,
        "cache_bytes", (json_int_t)cache_bytes(g),
        "prefill_seconds", g->prefill_seconds,
        "decode_seconds", g->decode_seconds));
    /* clang-format on */
}

static const char *plural(size_t count) { return count == 1 ? "" : "s"; }

static void print_summary(const generation *g, const request *q) {
    const wh_model_info *info = g->runner.info;
    if (strcmp(g->finish_reason, "context") == 0)
        fprintf(stderr, "stopped at the end of the model's context of %d tokens\n", info->context);
    if (q->snapshot) fprintf(stderr, "reused %d token%s, ", g->reused, plural(g->reused));
    int computed = g->prompt_count - g->reused;
    fprintf(stderr, "prefill %d token%s at %.1f/s, ", computed, plural(computed),
            computed / g->prefill_seconds);
    size_t made = json_array_size(g->tokens);
    fprintf(stderr, "decode %zu token%s", made, plural(made));
    /* The first token comes from the prefill's logits, and takes no pass of its own. */
    if (made > 1) fprintf(stderr, " at %.1f/s", (double)(made - 1) / g->decode_seconds);
    fprintf(stderr, ", cache %s (%s, %d query and %d KV heads)",
            cli_format_size((double)cache_bytes(g)).text,
            cli_format_kv_types(g->runner.options.kv).text, info->heads, info->kv_heads);
    if (q->temperature > 0) fprintf(stderr, ", seed %" PRId64, q->seed);
    fputc('\n', stderr);
}

static wh_status generate(generation *g, const request *q) {
    WH_TRY(read_prompt(g, q));
    WH_TRY(create_sampler(g, q));
    WH_TRY(create_output(g, q));
    WH_TRY(runner_load(&g->runner, g->prompt_count + g->limit, 1));
    WH_TRY(prefill(g));
    WH_TRY(decode(g, q));
    WH_TRY(q->json ? print_json(g, q) : write_text(g, "\n", 1));
    print_summary(g, q);
    return WH_OK;
}

/* ---- The command line ---- */

static bool parse(request *q, int argc, const char **argv, int *code) {
    cli_syntax syntax = {
        .about = "Continues a prompt, taken as it is. MODEL is a folder or a Hugging Face name.",
        .example = "writehead generate gpt2 --prompt 'Once upon a time' --temperature 0.8 --seed 1",
        .operands = {{"MODEL", &q->runner.model}},
        .options =
            {
                {"prompt", "TEXT", "the text to continue", .text = &q->prompt},
                {"prompt-file", "FILE", "read it from a file; - is standard input",
                 .text = &q->prompt_file},
                {"snapshot", "FILE", "keep the prompt's cache in FILE, and reuse what it holds",
                 .text = &q->snapshot},
                {"max-tokens", "N", "the most tokens to generate (default: 128)",
                 .integer = &q->max_tokens, .high = INT32_MAX},
                {"temperature", "T",
                 "0 takes the likeliest token (default: 0, or 1 with --top-k or --top-p)",
                 .real = &q->temperature, .high = 1000},
                {"top-k", "K", "sample among the K likeliest tokens (default: 0, all)",
                 .integer = &q->top_k, .high = INT32_MAX},
                {"top-p", "P",
                 "sample among the likeliest tokens whose probabilities reach P (default: 1)",
                 .real = &q->top_p, .high = 1},
                {"seed", "N", "makes sampling repeatable (default: random)",
                 .long_integer = &q->seed, .high = INT64_MAX},
                {"ignore-eos", NULL, "go on past an end-of-text token", .flag = &q->ignore_eos},
                runner_weights_option(&q->runner),
                runner_kv_option(&q->runner),
                runner_chunk_option(&q->runner),
                cli_threads_option(&q->runner.threads),
                cli_json_option(&q->json),
            },
    };
    return cli_parse(&syntax, argc, argv, code);
}

int cli_generate(int argc, const char **argv) {
    enum { UNSET = -1 };
    request q = {.max_tokens = 128, .temperature = UNSET, .top_p = 1, .seed = UNSET};
    int code;
    if (!parse(&q, argc, argv, &code)) return code;
    if (!q.prompt == !q.prompt_file)
        return cli_usage_error(argv[0], "give either --prompt or --prompt-file");
    q.runner.identify = q.snapshot != NULL;
    if (q.temperature == UNSET) q.temperature = q.top_k > 0 || q.top_p < 1 ? 1 : 0;
    if (q.seed == UNSET) {
        uint32_t seed = 0;
        if (q.temperature > 0 && getrandom(&seed, sizeof seed, 0) < 0)
            return cli_finish(WH_FAIL(WH_IO, "cannot draw a seed: %s", strerror(errno)));
        q.seed = seed;
    }

    generation g = {0};
    wh_status status = generate(&g, &q);
    close_generation(&g);
    return cli_finish(status);
}
