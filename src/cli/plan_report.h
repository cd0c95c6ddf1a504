/* Everything that `writehead plan` works out, and its three forms: text, JSON and a chart. */
#ifndef WH_CLI_PLAN_REPORT_H
#define WH_CLI_PLAN_REPORT_H

#include "planner/speed.h"

enum { PLAN_TYPES = WH_INT4 + 1 }; /* for arrays indexed by a cache's type, from WH_F32 on */

/* The model under one kind of attention. */
typedef struct plan_variant {
    wh_outline outline; /* without layers if the heads allow no such kind */
    wh_footprint footprints[PLAN_TYPES];
    wh_fit fits[PLAN_TYPES];
} plan_variant;

/* Neighbouring or not, the layers that are alike in everything. */
typedef struct plan_group {
    const wh_layer_outline *layer;
    int count;
} plan_group;

/* The two parts of a decode step. One runs after the other. */
typedef enum plan_part { PLAN_WEIGHTS, PLAN_ATTENTION, PLAN_PARTS } plan_part;

typedef struct plan_report {
    const char *name; /* as the user gave it; NULL for plain numbers and standard input */
    wh_outline outline;
    plan_group *groups; /* [group_count] */
    int group_count;
    wh_workload workload;
    wh_footprint footprint;
    plan_variant variants[WH_KINDS];

    wh_parameters parameters; /* all 0 if they are not known */
    wh_type weight_type;
    int64_t weight_bytes; /* 0 if that is not known */
    bool weight_bytes_given;

    int64_t memory; /* 0 if none was given */
    wh_fit fit, fit_after_weights;

    wh_work work[PLAN_PARTS];
    wh_work rates[PLAN_PARTS]; /* 0 where they are not known */
    double step_seconds;       /* 0 without a bandwidth */
} plan_report;

static inline const char *plan_part_name(plan_part part) {
    return part == PLAN_WEIGHTS ? "weights" : "attention";
}

/* "bytes" or "arithmetic"; NULL unless both rates are known. */
static inline const char *plan_bound(const plan_report *report, plan_part part) {
    wh_work rates = report->rates[part];
    if (rates.bytes == 0 || rates.operations == 0) return NULL;
    return wh_bytes_bind(report->work[part], rates) ? "bytes" : "arithmetic";
}

void plan_print(const plan_report *report);
json_t *plan_json(const plan_report *report);
wh_status plan_save_chart(const plan_report *report, const char *path);

/* Writes text from a config or the user, with U+FFFD for control characters and broken UTF-8. */
void plan_write_text(FILE *stream, const char *text, bool as_xml);

typedef struct plan_label {
    char text[32];
} plan_label;

/* Such as "1,048,576". */
plan_label plan_format_number(int64_t number);

/* Such as "GQA, 8 KV heads". */
plan_label plan_format_kind(const wh_layer_outline *layer);

#endif
