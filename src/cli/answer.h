/* One answer to one prompt, as generate and chat ask for it and show it. */
#ifndef WH_CLI_ANSWER_H
#define WH_CLI_ANSWER_H

#include <signal.h>

#include "cli/runner.h"
#include "cli/sampling.h"

typedef struct answer_options {
    sampling_options given;
    wh_sampling sampling; /* what comes of those, but for the seed */
    int64_t seed;
    int max_tokens, default_max_tokens; /* the default is 0 once --max-tokens has replaced it */
    const char *stops[WH_MAX_STOPS];
    int stop_count;
    bool ignore_eos, json;
} answer_options;

/* What they are before the command line is read. */
answer_options answer_defaults(int max_tokens);

/* Appends the options that choose and end tokens to a command's own, all but --max-tokens. */
void answer_add_options(cli_syntax *syntax, answer_options *options);

/* Checks them, fills in the defaults that depend on others, and draws a seed if one is needed.
 * Gives an exit code. */
int answer_resolve_options(answer_options *options, const char *command);

/* Refuses a checkpoint whose generation settings cannot be obeyed. It needs no weights. */
wh_status answer_check_checkpoint(const runner *r, const answer_options *options);

/* If the checkpoint was meant to be sampled and the user made no choice, says so on stderr. */
void answer_mention_suggestions(const runner *r, const answer_options *options);

typedef struct answer {
    /* The caller sets the prompt, and whatever else of the request the options do not. */
    wh_request_desc request;
    const volatile sig_atomic_t *interrupted; /* optional: ends the answer once it is not 0 */

    char *text; /* [text_bytes], and then a NUL */
    size_t text_bytes;
    json_t *tokens, *logprobs; /* the logprobs only with --json */
    const char *finish_reason; /* "stop", "length", "context" or "interrupted" */
    int reused_tokens;
    double prefill_seconds, decode_seconds;
} answer;

/* Runs the request on the runner's engine, whose context holds the prompt. Prints the text as it
 * comes, and a newline, or else one line of JSON at the end. The caller closes the answer. */
wh_status answer_print(answer *a, const runner *r, const answer_options *options);

void answer_close(answer *a);

#endif
