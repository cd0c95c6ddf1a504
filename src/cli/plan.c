/* writehead plan: works out the report on a model's outline. */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "cli/commands.h"
#include "cli/floor.h"
#include "cli/plan_report.h"
#include "cli/plan_source.h"
#include "nn/linear.h"

enum { DEFAULT_TOKENS = 4096 };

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

/* The option's type, or else the config's, or else bf16. */
static wh_status choose_type(wh_outline *outline, const char *option, wh_type given,
                             wh_type declared, wh_type *type) {
    *type = given ? given : declared ? declared : WH_BF16;
    if (given || declared) return WH_OK;
    return wh_outline_assume(outline, option, json_string(wh_type_name(*type)));
}

/* Models are served with 16-bit caches whatever they were saved in, so that is what is planned.
 * Running one never lowers precision unasked, and a note says where the two differ. */
static wh_status choose_cache_type(const plan_options *o, wh_outline *outline, wh_type *type) {
    wh_type half = outline->type == WH_F32 ? WH_TYPE_DEFAULT : outline->type;
    WH_TRY(choose_type(outline, "--kv", o->run.kv.keys, half, type));
    if (o->run.kv.keys || half || !o->model) return WH_OK;
    return wh_outline_note(outline,
                           "%s writehead's other commands default to an f32 cache for %s, twice "
                           "this size, unless given --kv bf16.",
                           outline->type ? "The checkpoint is f32." : "The config names no dtype.",
                           outline->type ? "it" : "an f32 checkpoint");
}

static wh_status choose_workload(const plan_options *o, plan_report *report) {
    wh_outline *outline = &report->outline;
    wh_workload *w = &report->workload;
    *w = (wh_workload){(int)o->tokens, (int)o->batch, o->run.prefill_chunk};
    if (!w->tokens) {
        w->tokens = outline->context ? outline->context : DEFAULT_TOKENS;
        WH_TRY(wh_outline_assume(outline, "--tokens", json_integer(w->tokens)));
    }
    WH_TRY(choose_cache_type(o, outline, &w->type));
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
static wh_status count_parameters(const plan_options *o, const wh_config *config,
                                  plan_report *report) {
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

static wh_status size_weights(const plan_options *o, const wh_config *config, plan_report *report) {
    if (config->object) WH_TRY(count_parameters(o, config, report));
    wh_parameters parameters = report->parameters;
    if (parameters.total == 0 && !o->weight_bytes) return WH_OK;

    wh_outline *outline = &report->outline;
    WH_TRY(choose_type(outline, "--weights", o->run.weights, outline->type, &report->weight_type));
    wh_type type = report->weight_type;
    report->weight_bytes = o->weight_bytes;
    if (!o->weight_bytes)
        report->weight_bytes = (int64_t)wh_weight_bytes(type, (size_t)parameters.total);
    if (parameters.total == 0) parameters.total = (double)o->weight_bytes / wh_type_bytes(type);
    report->work[PLAN_WEIGHTS] =
        wh_weights_work(&parameters, (double)report->weight_bytes, report->workload.batch);
    return WH_OK;
}

static wh_status bound_speed(const plan_options *o, plan_report *report) {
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

static wh_status run(const plan_options *o, plan_source *s, plan_report *report) {
    wh_outline *outline = &report->outline;
    WH_TRY(plan_source_read(o, s, outline));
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
    plan_options o;
    int code;
    if (!plan_parse_options(&o, argc, argv, &code)) return code;

    plan_source s = {0};
    plan_report report = {.name = o.model && strcmp(o.model, "-") != 0 ? o.model : NULL,
                          .memory = o.memory,
                          .weight_bytes_given = o.weight_bytes};
    code = cli_finish(run(&o, &s, &report));
    for (wh_kind kind = 0; kind < WH_KINDS; kind++) wh_outline_free(&report.variants[kind].outline);
    free(report.groups);
    wh_outline_free(&report.outline);
    plan_source_close(&s);
    return code;
}
