/* writehead plan: reads a model's outline or takes plain numbers, and works out the report. */
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#include "base/memory.h"
#include "cache/geometry.h"
#include "checkpoint/json_file.h"
#include "cli/cli.h"
#include "cli/commands.h"
#include "cli/floor.h"
#include "cli/plan_report.h"
#include "cli/quantity.h"
#include "cli/runner.h"
#include "cli/text_file.h"
#include "layer/linear.h"

enum { DEFAULT_TOKENS = 4096 };

/* A model in plain numbers. One that was not given is 0. */
typedef struct plain_model {
    int layers, heads, kv_heads, head_dim, value_dim, latent_rank, rope_dim;
    int64_t window;
} plain_model;

typedef struct options {
    const char *model, *plot;
    plain_model plain;
    int64_t tokens, batch, memory, weight_bytes, bandwidth, arithmetic;
    runner_options run; /* the types, the chunk and the threads of the run that is planned */
    bool measure, json;
} options;

/* ---- The command line ---- */

/* The options with units, as they were typed. */
typedef struct quantities {
    const char *tokens, *batch, *window, *bandwidth, *arithmetic;
} quantities;

static bool parse(options *o, quantities *q, int argc, const char **argv, int *code) {
    plain_model *m = &o->plain;
    cli_syntax syntax = {
        .about =
            "Sizes a model's KV cache, says what fits in memory, and bounds the speed of "
            "decoding.\n"
            "MODEL is a config.json, a folder or a Hugging Face name; without it, give --layers,\n"
            "--heads and --head-dim. 32k is 32,768, 8GB is 8 x 10^9 and 8GiB is 8 x 2^30.",
        .example = "writehead plan HuggingFaceTB/SmolLM2-135M-Instruct --tokens 8k --memory 8GiB\n"
                   "  writehead plan --layers 32 --heads 32 --kv-heads 8 --head-dim 128 --batch 16",
        .operands = {{"MODEL", &o->model, .optional = true}},
        .options = {
            {"tokens", "N", "tokens in a sequence (default: the model's context)",
             .text = &q->tokens},
            {"batch", "N", "sequences (default: 1)", .text = &q->batch},
            {"memory", "SIZE", "say how many tokens and sequences fit in this", .bytes = &o->memory,
             .high = INT64_MAX},
            runner_kv_option(&o->run),
            runner_weights_option(&o->run),
            {"weight-bytes", "SIZE", "the size of the weights (default: counted from the config)",
             .bytes = &o->weight_bytes, .high = INT64_MAX},
            {"bandwidth", "RATE", "bound the speed at this rate of reading, such as 50GB/s",
             .text = &q->bandwidth},
            {"arithmetic", "RATE", "and at this rate of arithmetic, such as 2TFLOPS",
             .text = &q->arithmetic},
            {"measure", NULL, "measure on this machine the rates that are not given",
             .flag = &o->measure},
            {"plot", "FILE.svg", "draw size against context for each kind", .text = &o->plot},
            runner_chunk_option(&o->run),
            {"layers", "N", "in place of MODEL: layers", .integer = &m->layers, .low = 1,
             WH_MAX_LAYERS},
            {"heads", "N", "query heads", .integer = &m->heads, .low = 1, WH_MAX_HEADS},
            {"kv-heads", "N", "key and value heads (default: --heads)", .integer = &m->kv_heads,
             .low = 1, WH_MAX_HEADS},
            {"head-dim", "N", "width of a key", .integer = &m->head_dim, .low = 1, WH_MAX_DIM},
            {"value-dim", "N", "width of a value (default: --head-dim)", .integer = &m->value_dim,
             .low = 1, WH_MAX_DIM},
            {"window", "N", "keys that a query sees (default: all)", .text = &q->window},
            {"latent-rank", "N", "MLA: width of the latent that is cached",
             .integer = &m->latent_rank, .low = 1, WH_MAX_DIM},
            {"rope-dim", "N", "MLA: width of the rotated key beside it (default: 64)",
             .integer = &m->rope_dim, .low = 0, WH_MAX_DIM},
            cli_threads_option(&o->run.threads),
            cli_json_option(&o->json),
        }};
    return cli_parse(&syntax, argc, argv, code);
}

static wh_status read_rate(const char *option, const char *text, quantity_kind kind,
                           int64_t *rate) {
    enum { LEAST_RATE = 1000000 };
    WH_TRY(quantity_parse(option, text, kind, INT64_MAX, rate));
    if (!text || *rate >= LEAST_RATE) return WH_OK;
    return WH_FAIL(WH_INVALID, "--%s is '%s', under a million a second; give a unit, such as %s",
                   option, text, kind == QUANTITY_BANDWIDTH ? "GB/s" : "TFLOPS");
}

static wh_status read_quantities(const quantities *q, options *o) {
    WH_TRY(quantity_parse("tokens", q->tokens, QUANTITY_COUNT, WH_MAX_TOKENS, &o->tokens));
    WH_TRY(quantity_parse("batch", q->batch, QUANTITY_COUNT, WH_MAX_BATCH, &o->batch));
    WH_TRY(quantity_parse("window", q->window, QUANTITY_COUNT, WH_MAX_TOKENS, &o->plain.window));
    WH_TRY(read_rate("bandwidth", q->bandwidth, QUANTITY_BANDWIDTH, &o->bandwidth));
    return read_rate("arithmetic", q->arithmetic, QUANTITY_ARITHMETIC, &o->arithmetic);
}

static wh_status check_plain_model(const plain_model *m) {
    const char *missing = !m->layers     ? "--layers"
                          : !m->heads    ? "--heads"
                          : !m->head_dim ? "--head-dim"
                                         : NULL;
    if (missing)
        return WH_FAIL(WH_INVALID, "%s is missing; give MODEL, or --layers, --heads and --head-dim",
                       m->layers || m->heads || m->head_dim ? missing : "MODEL");
    if (m->kv_heads && m->heads % m->kv_heads != 0)
        return WH_FAIL(WH_INVALID, "--kv-heads is %d, which does not divide --heads, %d",
                       m->kv_heads, m->heads);
    if (m->latent_rank && m->kv_heads)
        return WH_FAIL(WH_INVALID, "all heads share the one latent; leave out --kv-heads");
    if (!m->latent_rank && m->rope_dim >= 0)
        return WH_FAIL(WH_INVALID, "--rope-dim needs --latent-rank");
    return WH_OK;
}

static wh_status check_options(const options *o) {
    const plain_model *m = &o->plain;
    const char *ending = o->plot ? strrchr(o->plot, '.') : ".svg";
    if (!ending || strcasecmp(ending, ".svg") != 0)
        return WH_FAIL(WH_INVALID, "--plot is '%s'; it must name a file that ends in .svg",
                       o->plot);
    if (o->arithmetic && !o->bandwidth && !o->measure)
        return WH_FAIL(WH_INVALID, "--arithmetic needs --bandwidth or --measure");
    if (!o->model) return check_plain_model(m);
    if (m->layers || m->heads || m->kv_heads || m->head_dim || m->value_dim || m->window ||
        m->latent_rank || m->rope_dim >= 0)
        return WH_FAIL(WH_INVALID,
                       "MODEL has its own layers and heads; give either it or plain numbers");
    return WH_OK;
}

/* ---- The model ---- */

/* What an outline from a config borrows. */
typedef struct source {
    wh_checkpoint *checkpoint;
    wh_config config;
} source;

static wh_status read_piped_config(const char *path, wh_config *config) {
    char *text = NULL;
    config->path = strcmp(path, "-") == 0 ? "standard input" : path;
    wh_status status = text_file_read(path, &text);
    if (status == WH_OK && !*text) status = WH_FAIL(WH_CORRUPT, "%s is empty", config->path);
    if (status == WH_OK) status = wh_json_read_text(config->path, text, &config->object);
    free(text);
    return status;
}

static wh_status read_config(const char *model, source *s) {
    struct stat info;
    bool exists = stat(model, &info) == 0;
    if (strcmp(model, "-") == 0 || (exists && S_ISFIFO(info.st_mode)))
        return read_piped_config(model, &s->config);
    const char *ending = strstr(model, "://") ? NULL : strrchr(model, '.');
    if (exists ? !S_ISDIR(info.st_mode) : ending && strcmp(ending, ".json") == 0) {
        s->config.path = model;
        return wh_json_read_file(model, &s->config.object);
    }
    WH_TRY(wh_checkpoint_open(model, NULL, NULL, &s->checkpoint));
    return wh_config_read(s->checkpoint, "config.json", &s->config);
}

static wh_status or_assume(wh_outline *outline, const char *option, bool given, int fallback,
                           int *value) {
    if (given) return WH_OK;
    *value = fallback;
    return wh_outline_assume(outline, option, json_integer(fallback));
}

static wh_status outline_plain_model(plain_model m, wh_outline *outline) {
    *outline = (wh_outline){
        .model_type = "", .layer_count = m.layers, .assumed = json_object(), .notes = json_array()};
    outline->layers = wh_calloc(m.layers, sizeof *outline->layers, "a model's layers");
    if (!outline->layers) return WH_NO_MEMORY;
    wh_layer_outline layer = {.heads = m.heads,
                              .kv_heads = m.kv_heads,
                              .head_dim = m.head_dim,
                              .value_dim = m.value_dim ? m.value_dim : m.head_dim,
                              .window = (int)m.window};
    if (m.latent_rank) {
        WH_TRY(or_assume(outline, "--rope-dim", m.rope_dim >= 0, WH_USUAL_ROPE_DIM, &m.rope_dim));
        WH_TRY(wh_check_range("--latent-rank plus --rope-dim", m.latent_rank + m.rope_dim, 1,
                              WH_MAX_DIM));
        outline->latent = (wh_latent_outline){0, m.latent_rank, m.head_dim - m.rope_dim, m.rope_dim,
                                              layer.value_dim};
        layer.latent = true;
        layer.kv_heads = 1;
        layer.head_dim = m.latent_rank + m.rope_dim;
        layer.value_dim = m.latent_rank;
    }
    WH_TRY(or_assume(outline, "--kv-heads", layer.kv_heads, m.heads, &layer.kv_heads));
    for (int i = 0; i < m.layers; i++) outline->layers[i] = layer;
    return WH_OK;
}

static bool are_alike(const wh_layer_outline *a, const wh_layer_outline *b) {
    return a->kind == b->kind && a->recurrent == b->recurrent && a->cross == b->cross &&
           a->heads == b->heads && a->kv_heads == b->kv_heads && a->head_dim == b->head_dim &&
           a->value_dim == b->value_dim && a->latent == b->latent && a->window == b->window &&
           a->chunked == b->chunked;
}

static wh_status group_layers(plan_report *report) {
    const wh_outline *outline = &report->outline;
    report->groups = wh_calloc(outline->layer_count, sizeof *report->groups, "a model's layers");
    if (!report->groups) return WH_NO_MEMORY;
    for (int i = 0; i < outline->layer_count; i++) {
        plan_group *group = report->groups;
        while (group->layer && !are_alike(group->layer, &outline->layers[i])) group++;
        report->group_count += !group->layer;
        *group = (plan_group){&outline->layers[i], group->count + 1};
    }
    return WH_OK;
}

/* ---- The report ---- */

static wh_status choose_type(wh_outline *outline, const char *option, wh_type given,
                             wh_type *type) {
    *type = given ? given : outline->type ? outline->type : WH_BF16;
    return given ? WH_OK : wh_outline_assume(outline, option, json_string(wh_type_name(*type)));
}

static wh_status choose_workload(const options *o, plan_report *report) {
    wh_outline *outline = &report->outline;
    wh_workload *w = &report->workload;
    *w = (wh_workload){(int)o->tokens, (int)o->batch, o->run.prefill_chunk};
    WH_TRY(or_assume(outline, "--tokens", w->tokens,
                     outline->context ? outline->context : DEFAULT_TOKENS, &w->tokens));
    WH_TRY(choose_type(outline, "--kv", o->run.kv.keys, &w->type));
    w->value_type = o->run.kv.values ? o->run.kv.values : w->type;
    if (outline->latent.kv_rank && w->value_type != w->type)
        return WH_FAIL(WH_INVALID, "MLA stores keys and values as one latent; give --kv one type");
    if (!outline->context || w->tokens <= outline->context) return WH_OK;
    return wh_outline_note(outline, "--tokens is past the model's context of %s.",
                           plan_format_number(outline->context).text);
}

static wh_status size_variant(plan_report *report, wh_kind kind) {
    plan_variant *variant = &report->variants[kind];
    WH_TRY(wh_outline_as_kind(&report->outline, kind, &variant->outline));
    wh_workload workload = report->workload;
    for (wh_type type = WH_F32; variant->outline.layer_count && type <= WH_INT4; type++) {
        workload.type = workload.value_type = type;
        wh_status status =
            wh_footprint_of(&variant->outline, &workload, &variant->footprints[type]);
        if (status != WH_OK)
            return WH_FAIL(status, "as %s in %s, %s", wh_kind_name(kind), wh_type_name(type),
                           wh_last_error());
        WH_TRY(wh_fit_of(&variant->outline, &workload, report->memory, &variant->fits[type]));
    }
    return WH_OK;
}

/* Of the message "PATH: KEY is VALUE; RULE", the note repeats the middle. */
static wh_status note_uncounted(wh_outline *outline) {
    const char *cause = wh_last_error();
    size_t path = strlen(outline->text.path);
    if (strncmp(cause, outline->text.path, path) == 0 && cause[path] == ':') cause += path + 2;
    return wh_outline_note(outline,
                           "Not counted: the weights, as %.*s. --weight-bytes gives their size.",
                           (int)strcspn(cause, ";"), cause);
}

/* A cache can be planned without the weights, so a config that does not tell them is no error. */
static wh_status count_parameters(const options *o, const wh_config *config, plan_report *report) {
    wh_outline *outline = &report->outline;
    wh_status status = wh_parameters_count(config, outline, &report->parameters);
    if (status != WH_OK && status != WH_UNSUPPORTED && status != WH_CORRUPT) return status;
    if (o->weight_bytes) return WH_OK;
    if (status != WH_OK) return note_uncounted(outline);
    if (outline->text.object != config->object || wh_config_get(config, "vision_config"))
        WH_TRY(wh_outline_note(outline, "Not counted: any weights outside the language model."));
    if (!wh_config_get(config,
                       wh_config_spelling(config, WH_KEYS("quantization_config", "quantization"))))
        return WH_OK;
    return wh_outline_note(outline, "The checkpoint has a quantisation of its own. To plan for "
                                    "that, give its size with --weight-bytes.");
}

static wh_status size_weights(const options *o, const wh_config *config, plan_report *report) {
    if (config->object) WH_TRY(count_parameters(o, config, report));
    wh_parameters parameters = report->parameters;
    if (parameters.total == 0 && !o->weight_bytes) return WH_OK;

    WH_TRY(choose_type(&report->outline, "--weights", o->run.weights, &report->weight_type));
    wh_type type = report->weight_type;
    report->weight_bytes = o->weight_bytes;
    if (!o->weight_bytes)
        report->weight_bytes = (int64_t)wh_weight_bytes(type, (size_t)parameters.total);
    if (parameters.total == 0) parameters.total = (double)o->weight_bytes / wh_type_bytes(type);
    report->work[PLAN_WEIGHTS] =
        wh_weights_work(&parameters, (double)report->weight_bytes, report->workload.batch);
    return WH_OK;
}

static wh_status bound_speed(const options *o, plan_report *report) {
    enum { PROBE_BYTES = 512 << 20 }; /* well past any CPU's caches */
    WH_TRY(wh_attention_work(&report->outline, &report->workload, &report->work[PLAN_ATTENTION]));
    double bandwidth = (double)o->bandwidth;
    if (o->measure && !o->bandwidth)
        WH_TRY(floor_bandwidth(PROBE_BYTES, o->run.threads, &bandwidth));
    for (plan_part part = 0; part < PLAN_PARTS && bandwidth > 0; part++) {
        if (report->work[part].bytes == 0) continue;
        wh_work *rates = &report->rates[part];
        *rates = (wh_work){bandwidth, (double)o->arithmetic};
        wh_type type = part == PLAN_WEIGHTS ? report->weight_type : report->workload.type;
        if (o->measure && !o->arithmetic)
            WH_TRY(floor_arithmetic(type, o->run.threads, &rates->operations));
        report->step_seconds += wh_least_seconds(report->work[part], *rates);
    }
    return WH_OK;
}

static wh_status run(const options *o, source *s, plan_report *report) {
    wh_outline *outline = &report->outline;
    if (o->model) WH_TRY(read_config(o->model, s));
    WH_TRY(o->model ? wh_outline_read(&s->config, outline)
                    : outline_plain_model(o->plain, outline));
    WH_TRY(group_layers(report));
    WH_TRY(choose_workload(o, report));
    WH_TRY(wh_footprint_of(outline, &report->workload, &report->footprint));
    for (wh_kind kind = 0; kind < WH_KINDS; kind++) WH_TRY(size_variant(report, kind));
    WH_TRY(size_weights(o, &s->config, report));
    WH_TRY(wh_fit_of(outline, &report->workload, o->memory, &report->fit));
    WH_TRY(wh_fit_of(outline, &report->workload, o->memory - report->weight_bytes,
                     &report->fit_after_weights));
    WH_TRY(bound_speed(o, report));

    if (o->plot) WH_TRY(plan_save_chart(report, o->plot));
    if (o->json) return cli_print_json(plan_json(report));
    plan_print(report);
    return WH_OK;
}

int cli_plan(int argc, const char **argv) {
    options o = {.plain.rope_dim = -1, .batch = 1, .run.prefill_chunk = WH_DEFAULT_PREFILL_CHUNK};
    quantities typed = {0};
    int code;
    if (!parse(&o, &typed, argc, argv, &code)) return code;
    if (read_quantities(&typed, &o) != WH_OK || check_options(&o) != WH_OK)
        return cli_usage_error(argv[0], "%s", wh_last_error());

    source s = {0};
    plan_report report = {.name = o.model && strcmp(o.model, "-") != 0 ? o.model : NULL,
                          .memory = o.memory,
                          .weight_bytes_given = o.weight_bytes};
    code = cli_finish(run(&o, &s, &report));
    for (wh_kind kind = 0; kind < WH_KINDS; kind++) wh_outline_free(&report.variants[kind].outline);
    free(report.groups);
    wh_outline_free(&report.outline);
    wh_config_close(&s.config);
    wh_checkpoint_destroy(s.checkpoint);
    return code;
}
