/* One answer to one prompt, as generate and chat ask for it and show it. */
#ifndef WH_CLI_ANSWER_H
#define WH_CLI_ANSWER_H

#include <signal.h>

#include "cli/runner.h"
#include "cli/sampling.h"
#include "tokenizer/text.h"

typedef struct answer_options {
    sampling_options sampling;
    int64_t seed;   /* negative until it is given or drawn */
    int max_tokens; /* negative if it was not given */
    const char *stops[WH_MAX_STOPS];
    int stop_count;
    bool ignore_eos, json;
    wh_request_desc request; /* from answer_prepare: all but the prompt and the seed */
} answer_options;

/* cli_parse, after adding the options that choose and end tokens, all but --max-tokens. */
bool answer_parse(cli_syntax *syntax, answer_options *options, int argc, const char **argv,
                  int *code);

/* Fills in `request` from the options and the checkpoint's generation settings, and draws a seed
 * if one is needed. It needs no weights. */
wh_status answer_prepare(answer_options *options, const runner *r, int default_max_tokens);

/* The caller sets the first two fields, and zeroes the rest. */
typedef struct answer {
    wh_prompt prompt;
    const volatile sig_atomic_t *interrupted; /* optional: ends the answer once it is not 0 */

    wh_list text;
    json_t *tokens, *logprobs; /* the logprobs only with --json */
    const char *finish_reason; /* "stop", "length", "context" or "interrupted" */
    int reused_tokens;
    int64_t drafted_tokens, accepted_tokens;
    double share_read; /* of the keys */
    double prefill_seconds, decode_seconds;
} answer;

/* Answers the prompt on the runner's engine, whose context holds it. Prints the text as it
 * comes, and a newline, or else one line of JSON at the end. The caller closes the answer. */
wh_status answer_print(answer *a, const runner *r, const answer_options *options);

void answer_close(answer *a);

#endif
