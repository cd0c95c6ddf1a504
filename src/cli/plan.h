/* The three forms of `writehead plan`'s report: text, JSON and a chart. */
#ifndef WH_CLI_PLAN_H
#define WH_CLI_PLAN_H

#include "cli/cli.h"
#include "planner/planner.h"

/* name is the model as the user gave it, or NULL for plain numbers and standard input. */
void plan_print(const wh_estimate *e, const char *name, bool weight_bytes_given);
json_t *plan_json(const wh_estimate *e);
wh_status plan_save_chart(const wh_estimate *e, const char *name, const char *path);

/* "bytes" or "arithmetic"; NULL unless both rates are known. */
static inline const char *plan_bound(const wh_step_part *part) {
    if (part->rates.bytes == 0 || part->rates.operations == 0) return NULL;
    return part->bytes_bind ? "bytes" : "arithmetic";
}

static inline cli_label plan_format_types(const wh_workload *w) {
    return cli_format_kv_types((cli_kv_types){w->type, w->value_type});
}

/* Writes text from a config or the user, with U+FFFD for control characters and broken UTF-8. */
void plan_write_text(FILE *stream, const char *text, bool as_xml);

/* Such as "1,048,576". */
cli_label plan_format_number(int64_t number);

/* Such as "GQA, 8 KV heads". */
cli_label plan_format_kind(const wh_layer_config *layer);

#endif
