/* The command line of `writehead plan`. */
#ifndef WH_CLI_PLAN_OPTIONS_H
#define WH_CLI_PLAN_OPTIONS_H

#include "cli/runner.h"

/* A model in plain numbers. One that was not given is 0, but rope_dim is then -1. */
typedef struct plan_numbers {
    int layers, heads, kv_heads, head_dim, value_dim, latent_rank, rope_dim;
    int64_t window;
} plan_numbers;

typedef struct plan_options {
    const char *model, *plot;
    plan_numbers plain;
    int64_t batch;
    int64_t tokens, memory, weight_bytes, bandwidth, arithmetic; /* 0: not given */
    runner_options run; /* the types, the chunk and the threads of the run that is planned */
    bool measure, json;
} plan_options;

/* As cli_parse. */
bool plan_parse_options(plan_options *options, int argc, const char **argv, int *code);

#endif
