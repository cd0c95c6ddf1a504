/* Steps the engine through one request, and prints what comes of it. */
#include "cli/answer.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/sizes.h"
#include "engine/answer_text.h"
#include "model/model.h"

/* ---- Options ---- */

enum { UNSET = -1 };

answer_options answer_defaults(int max_tokens) {
    return (answer_options){{.temperature = UNSET, .top_p = 1}, UNSET, max_tokens};
}

void answer_add_options(cli_syntax *syntax, answer_options *options) {
    wh_sampling *s = &options->sampling;
    const cli_option added[] = {
        {"temperature", "T",
         "0 takes the likeliest token (default: 0, or 1 with --top-k, --top-p or --min-p)",
         .real = &s->temperature, .high = 1000},
        {"top-k", "K", "sample among the K likeliest tokens (default: 0, all)",
         .integer = &s->top_k, .high = INT32_MAX},
        {"top-p", "P", "sample among the likeliest tokens whose probabilities reach P (default: 1)",
         .real = &s->top_p, .high = 1},
        {"min-p", "P",
         "sample among tokens at least P times as likely as the likeliest (default: 0)",
         .real = &s->min_p, .high = 1},
        {"repetition-penalty", "R",
         "lower the logits of tokens that have occurred (default: 1, no)",
         .real = &s->repetition_penalty, .low = 1, .high = 1000},
        {"seed", "N", "makes sampling repeatable (default: random)", .long_integer = &options->seed,
         .high = INT64_MAX},
        {"stop", "TEXT", "end an answer where TEXT would begin; may be repeated",
         .text = options->stops, .text_count = &options->stop_count, .high = WH_MAX_STOPS},
        {"ignore-eos", NULL, "go on past an end-of-text token", .flag = &options->ignore_eos},
        cli_json_option(&options->json),
    };
    size_t count = 0;
    while (syntax->options[count].name) count++;
    for (size_t i = 0; i < WH_COUNT(added) && count < CLI_MAX_OPTIONS; i++)
        syntax->options[count++] = added[i];
}

int answer_resolve_options(answer_options *options, const char *command) {
    wh_request_desc stops = {.stop_strings = options->stops,
                             .stop_string_count = options->stop_count};
    if (wh_check_stop_strings(&stops) != WH_OK)
        return cli_usage_error(command, "--stop must be UTF-8 of 1 to %d bytes", WH_MAX_STOP_BYTES);
    wh_sampling *s = &options->sampling;
    bool cuts = s->top_k > 0 || s->top_p < 1 || s->min_p > 0;
    options->greedy_unasked = s->temperature == UNSET && !cuts;
    if (s->temperature == UNSET) s->temperature = cuts;
    if (s->top_p == 0) s->top_k = 1; /* the engine reads a top_p of 0 as "no limit" */
    if (options->seed != UNSET) return CLI_OK;
    uint32_t seed = 0;
    if (s->temperature > 0 && getrandom(&seed, sizeof seed, 0) < 0)
        return cli_finish(WH_FAIL(WH_IO, "cannot draw a seed: %s", strerror(errno)));
    options->seed = seed;
    return CLI_OK;
}

void answer_mention_suggestions(const runner *r, const answer_options *options) {
    static const char *const settings[][2] = {{"top_k", "top-k"},
                                              {"top_p", "top-p"},
                                              {"min_p", "min-p"},
                                              {"repetition_penalty", "repetition-penalty"}};
    wh_config config;
    if (!options->greedy_unasked ||
        wh_config_read(r->model->checkpoint, "generation_config.json", &config) != WH_OK)
        return;
    if (json_is_true(wh_config_get(&config, "do_sample"))) {
        const json_t *value = wh_config_get(&config, "temperature");
        fprintf(stderr, "taking the likeliest tokens; the checkpoint suggests --temperature %g",
                json_is_number(value) ? json_number_value(value) : 1);
        for (size_t i = 0; i < WH_COUNT(settings); i++) {
            value = wh_config_get(&config, settings[i][0]);
            if (json_is_number(value))
                fprintf(stderr, " --%s %.10g", settings[i][1], json_number_value(value));
        }
        fputc('\n', stderr);
    }
    wh_config_close(&config);
}

/* ---- Running ---- */

typedef struct streams {
    FILE *kept;  /* into the answer's text */
    FILE *shown; /* NULL with --json */
} streams;

static wh_status show(FILE *stream, const char *text, size_t length) {
    if (!stream || (fwrite(text, 1, length, stream) == length && fflush(stream) == 0)) return WH_OK;
    return WH_FAIL(WH_IO, "cannot write the text: %s", strerror(errno));
}

static wh_status take_token(answer *a, streams to, const wh_event *event) {
    if (json_array_append_new(a->tokens, json_integer(event->token.id)) != 0 ||
        json_array_append_new(a->logprobs, json_real(event->token.logprob)) != 0)
        return WH_FAIL(WH_NO_MEMORY, "out of memory for the result");
    if (event->finish == WH_FINISH_STOP_ID || event->finish == WH_FINISH_STOP_STRING)
        a->finish_reason = "stop";
    WH_TRY(show(to.kept, event->text, event->text_bytes));
    return show(to.shown, event->text, event->text_bytes);
}

/* The first token comes from the prefill's logits, so its step counts as prefill. */
static wh_status timed_step(answer *a, wh_engine *engine) {
    double start = wh_seconds(), forward_start = wh_engine_get_stats(engine).forward_seconds;
    WH_TRY(wh_engine_step(engine));
    if (json_array_size(a->tokens)) a->decode_seconds += wh_seconds() - start;
    else a->prefill_seconds += wh_engine_get_stats(engine).forward_seconds - forward_start;
    return WH_OK;
}

static wh_status step_to_end(answer *a, wh_engine *engine, streams to) {
    while (!a->interrupted || !*a->interrupted) {
        WH_TRY(timed_step(a, engine));
        for (wh_event event; wh_engine_next_event(engine, &event);) {
            if (event.kind == WH_EVENT_END)
                return event.status == WH_OK ? WH_OK : WH_FAIL(event.status, "%s", event.error);
            WH_TRY(take_token(a, to, &event));
        }
    }
    a->finish_reason = "interrupted";
    return WH_OK;
}

static wh_status run(answer *a, wh_engine *engine, const answer_options *options, streams to) {
    wh_request_desc desc = a->request;
    int room = wh_engine_get_info(engine)->context - desc.prompt.count;
    desc.max_tokens = (int)wh_min(options->max_tokens, room);
    desc.prompt_only = desc.max_tokens == 0;
    desc.sampling = options->sampling;
    desc.sampling.seed = (uint64_t)options->seed;
    desc.ignore_eos = options->ignore_eos;
    if (options->ignore_eos) desc.stop_id_count = 0;
    desc.stop_strings = options->stops;
    desc.stop_string_count = options->stop_count;
    desc.logprobs = options->json;
    a->finish_reason = room < options->max_tokens ? "context" : "length";

    wh_request *request;
    WH_TRY(wh_engine_submit(engine, &desc, &request));
    wh_status status = step_to_end(a, engine, to);
    a->reused_tokens = wh_request_get_usage(request).cached_tokens;
    wh_request_release(request);
    return status;
}

static wh_status print_json(const answer *a, const runner *r, const answer_options *options) {
    json_t *prompt = json_array();
    for (int i = 0; i < a->request.prompt.count; i++)
        json_array_append_new(prompt, json_integer(a->request.prompt.tokens[i]));
    /* clang-format off */
    return cli_print_json(json_pack("{so si sO sO ss% ss sI ss ss sI sI sf sf}",
        "prompt_tokens", prompt,
        "reused_tokens", a->reused_tokens,
        "tokens", a->tokens,
        "logprobs", a->logprobs,
        "text", a->text, a->text_bytes,
        "finish_reason", a->finish_reason,
        "seed", (json_int_t)options->seed,
        "weights", wh_type_name(r->info->weight_type),
        "kv", cli_format_kv_types(r->options.kv).text,
        "weight_bytes", (json_int_t)r->info->weight_bytes,
        "cache_bytes", (json_int_t)wh_engine_get_stats(r->engine).peak_live_bytes,
        "prefill_seconds", a->prefill_seconds,
        "decode_seconds", a->decode_seconds));
    /* clang-format on */
}

wh_status answer_print(answer *a, const runner *r, const answer_options *options) {
    a->tokens = json_array();
    a->logprobs = json_array();
    streams to = {open_memstream(&a->text, &a->text_bytes), options->json ? NULL : stdout};
    wh_status status = a->tokens && a->logprobs && to.kept
                           ? run(a, r->engine, options, to)
                           : WH_FAIL(WH_NO_MEMORY, "out of memory for the result");
    if (to.kept) fclose(to.kept);
    WH_TRY(status);
    return options->json ? print_json(a, r, options) : show(stdout, "\n", 1);
}

void answer_close(answer *a) {
    free(a->text);
    json_decref(a->tokens);
    json_decref(a->logprobs);
}
