/* The model that `writehead plan` is about: a config from anywhere, or plain numbers. */
#ifndef WH_CLI_PLAN_SOURCE_H
#define WH_CLI_PLAN_SOURCE_H

#include "cli/plan_options.h"
#include "model/outline.h"

/* What an outline borrows. It stays zeroed for plain numbers. */
typedef struct plan_source {
    wh_checkpoint *checkpoint;
    wh_config config;
} plan_source;

/* source starts zeroed. The caller closes it and frees the outline, even after a failure. */
wh_status plan_source_read(const plan_options *options, plan_source *source, wh_outline *outline);
void plan_source_close(plan_source *source);

#endif
