/* The sampling options, and the request that they and a checkpoint describe. */
#include "cli/sampling.h"

#include "base/sizes.h"
#include "model/model.h"

#define IGNORE_OPTION "ignore-generation-config"

sampling_options sampling_unset(void) { return (sampling_options){-1, -1, -1, -1, -1}; }

void sampling_add_options(cli_syntax *syntax, sampling_options *options, sampling_default base) {
#define HELP(text, greedy)                                                                         \
    (base == SAMPLING_GREEDY ? text " (default: " greedy ")" : text " (default: the checkpoint's)")
    const cli_option added[] = {
        {"temperature", "T",
         HELP("0 takes the likeliest token", "0, or 1 with --top-k, --top-p or --min-p"),
         .real = &options->temperature, .high = 1000},
        {"top-k", "K", HELP("sample among the K likeliest tokens", "0, all"),
         .integer = &options->top_k, .high = INT32_MAX},
        {"top-p", "P", HELP("sample among the likeliest tokens whose probabilities reach P", "1"),
         .real = &options->top_p, .high = 1},
        {"min-p", "P", HELP("sample among tokens at least P times as likely as the likeliest", "0"),
         .real = &options->min_p, .high = 1},
        {"repetition-penalty", "R", HELP("lower the logits of tokens that have occurred", "1, no"),
         .real = &options->repetition_penalty, .low = 1, .high = 1000},
        {IGNORE_OPTION, NULL, "take only the start and end tokens from generation_config.json",
         .flag = &options->ignore_checkpoint},
    };
#undef HELP
    cli_add_options(syntax, added, WH_COUNT(added));
}

/* Whether they narrow the choice of tokens, which implies sampling. */
static bool asks_for_filter(const sampling_options *o) {
    return o->top_k > 0 || (o->top_p >= 0 && o->top_p < 1) || o->min_p > 0;
}

static void override(const sampling_options *o, wh_sampling *sampling) {
    if (o->temperature >= 0) sampling->temperature = o->temperature;
    else if (sampling->temperature == 0 && asks_for_filter(o)) sampling->temperature = 1;
    if (o->top_k >= 0) sampling->top_k = o->top_k;
    if (o->top_p >= 0) sampling->top_p = o->top_p;
    if (o->top_p == 0) sampling->top_k = 1; /* the engine reads a top_p of 0 as 1 */
    if (o->min_p >= 0) sampling->min_p = o->min_p;
    if (o->repetition_penalty >= 0) sampling->repetition_penalty = o->repetition_penalty;
}

wh_status sampling_describe(const sampling_options *options, wh_model *model, sampling_default base,
                            wh_request_desc *request) {
    bool greedy = base == SAMPLING_GREEDY;
    *request = (wh_request_desc){.sampling.temperature = greedy ? 0 : 1};
    wh_status status = options->ignore_checkpoint ? WH_OK
                       : greedy                   ? wh_model_read_rules(model, request)
                                                  : wh_model_describe_request(model, request);
    if (status != WH_OK)
        return WH_FAIL(status, "%s; --" IGNORE_OPTION " runs the model without it",
                       wh_last_error());
    override(options, &request->sampling);
    return WH_OK;
}

void sampling_mention_checkpoint(const sampling_options *options, const wh_model *model) {
    if (options->ignore_checkpoint || options->temperature >= 0 || asks_for_filter(options)) return;
    wh_sampling s = {0};
    if (wh_model_read_sampling(model, &s) != WH_OK) {
        fprintf(stderr, "taking the likeliest tokens; %s\n", wh_last_error());
        return;
    }
    bool filters = s.top_k || s.top_p < 1 || s.min_p > 0;
    bool asked = json_is_true(wh_config_get(&model->generation.settings, "do_sample"));
    bool samples = s.temperature > 0 && (asked || filters || s.temperature != 1);
    bool penalizes = asked && s.repetition_penalty > 1 && options->repetition_penalty < 0;
    if (!samples && !penalizes) return;
    fputs("taking the likeliest tokens; the checkpoint suggests", stderr);
    if (samples) fprintf(stderr, " --temperature %.10g", s.temperature);
    if (samples && s.top_k) fprintf(stderr, " --top-k %d", s.top_k);
    if (samples && s.top_p < 1) fprintf(stderr, " --top-p %.10g", s.top_p);
    if (samples && s.min_p > 0) fprintf(stderr, " --min-p %.10g", s.min_p);
    if (penalizes) fprintf(stderr, " --repetition-penalty %.10g", s.repetition_penalty);
    fputc('\n', stderr);
}
