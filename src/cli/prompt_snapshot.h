/* A file that carries a prompt's keys and values from one run to the next. */
#ifndef WH_CLI_PROMPT_SNAPSHOT_H
#define WH_CLI_PROMPT_SNAPSHOT_H

#include "cli/runner.h"
#include "writehead/snapshot.h"

/* Without a path, every call does nothing. The caller destroys `saved`. */
typedef struct prompt_snapshot {
    const char *path;
    const int32_t *prompt; /* [count] */
    int count;
    wh_snapshot *saved; /* NULL if there is no file yet */
    int common;         /* the tokens that start both the prompt and the file */
} prompt_snapshot;

/* Needs no weights, so that a bad path fails early. */
wh_status prompt_snapshot_open(prompt_snapshot *s);

/* Replaces the runner's empty sequence by what the file has of the prompt, but for its last token.
 */
wh_status prompt_snapshot_restore(const prompt_snapshot *s, runner *r);

/* Saves the runner's sequence, which is the prompt, unless the file holds all of it already. */
wh_status prompt_snapshot_save(const prompt_snapshot *s, const runner *r);

#endif
