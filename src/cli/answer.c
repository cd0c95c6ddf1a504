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

/* ---- Options ---- */

enum { UNSET = -1 };

answer_options answer_defaults(int max_tokens) {
    return (answer_options){sampling_unset(), .seed = UNSET, UNSET, max_tokens};
}

void answer_add_options(cli_syntax *syntax, answer_options *options) {
    sampling_add_options(syntax, &options->given, SAMPLING_GREEDY);
    const cli_option added[] = {
        {"seed", "N", "makes sampling repeatable (default: random)", .long_integer = &options->seed,
         .high = INT64_MAX},
        {"stop", "TEXT", "end an answer where TEXT would begin; may be repeated",
         .text = options->stops, .text_count = &options->stop_count, .high = WH_MAX_STOPS},
        {"ignore-eos", NULL, "go on past an end-of-text token", .flag = &options->ignore_eos},
        cli_json_option(&options->json),
    };
    cli_add_options(syntax, added, WH_COUNT(added));
}

int answer_resolve_options(answer_options *options, const char *command) {
    wh_request_desc stops = {.stop_strings = options->stops,
                             .stop_string_count = options->stop_count};
    if (wh_check_stop_strings(&stops) != WH_OK)
        return cli_usage_error(command, "--stop must be UTF-8 of 1 to %d bytes", WH_MAX_STOP_BYTES);
    if (options->max_tokens == UNSET) options->max_tokens = options->default_max_tokens;
    else options->default_max_tokens = 0;
    sampling_override(&options->given, &options->sampling);
    if (options->seed != UNSET) return CLI_OK;
    uint32_t seed = 0;
    if (options->sampling.temperature > 0 && getrandom(&seed, sizeof seed, 0) < 0)
        return cli_finish(WH_FAIL(WH_IO, "cannot draw a seed: %s", strerror(errno)));
    options->seed = seed;
    return CLI_OK;
}

wh_status answer_check_checkpoint(const runner *r, const answer_options *options) {
    return sampling_describe(&options->given, r->model, SAMPLING_GREEDY, &(wh_request_desc){0});
}

void answer_mention_suggestions(const runner *r, const answer_options *options) {
    sampling_mention_checkpoint(&options->given, r->model);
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

static wh_status run(answer *a, const runner *r, const answer_options *options, streams to) {
    wh_engine *engine = r->engine;
    wh_request_desc desc = a->request, rules;
    WH_TRY(sampling_describe(&options->given, r->model, SAMPLING_GREEDY, &rules));
    int most = options->max_tokens, room = wh_engine_get_info(engine)->context - desc.prompt.count;
    if (options->default_max_tokens && rules.max_tokens) most = (int)wh_min(most, rules.max_tokens);
    desc.max_tokens = (int)wh_min(most, room);
    desc.prompt_only = desc.max_tokens == 0;
    desc.sampling = rules.sampling;
    desc.sampling.seed = (uint64_t)options->seed;
    desc.ignore_eos = options->ignore_eos;
    if (options->ignore_eos) desc.stop_id_count = 0;
    desc.stop_strings = options->stop_count ? options->stops : rules.stop_strings;
    desc.stop_string_count = options->stop_count ? options->stop_count : rules.stop_string_count;
    desc.logprobs = options->json;
    a->finish_reason = room < most ? "context" : "length";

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
                           ? run(a, r, options, to)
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
