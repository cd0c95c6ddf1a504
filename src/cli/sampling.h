/* How generate, chat and serve choose tokens: their options, over the checkpoint's settings. */
#ifndef WH_CLI_SAMPLING_H
#define WH_CLI_SAMPLING_H

#include "cli/cli.h"
#include "writehead/engine.h"

/* A number that was not given is negative. */
typedef struct sampling_options {
    double temperature, top_p, min_p, repetition_penalty;
    int top_k;
    bool ignore_checkpoint;
} sampling_options;

/* What a command does where no option says otherwise. */
typedef enum sampling_default { SAMPLING_GREEDY, SAMPLING_CHECKPOINT } sampling_default;

/* The options before the command line is read. */
sampling_options sampling_unset(void);

void sampling_add_options(cli_syntax *syntax, sampling_options *options, sampling_default base);

/* wh_model_describe_request under the options. Even SAMPLING_GREEDY takes the checkpoint's banned
 * tokens, stop strings and max_tokens. */
wh_status sampling_describe(const sampling_options *options, wh_model *model, sampling_default base,
                            wh_request_desc *request);

/* For a greedy command whose user made no choice: if the checkpoint asks for something else, gives
 * the options for that on stderr. */
void sampling_mention_checkpoint(const sampling_options *options, const wh_model *model);

#endif
