/* Line editing and history for standard input's terminal. There is one at a time. */
#ifndef WH_CLI_EDITOR_H
#define WH_CLI_EDITOR_H

#include <signal.h>
#include <stdio.h>

#include "base/error.h"

typedef struct editor editor;

/* From now until it is closed, what is typed waits unseen for the next editor_read. The caller
 * closes *e even after a failure, and sets *interrupted at SIGINT. */
wh_status editor_open(const volatile sig_atomic_t *interrupted, size_t max_characters, editor **e);
void editor_close(editor *e);

/* Prompts for a message, and writes it to `to` in UTF-8. It writes nothing once *interrupted is
 * set, or at the end of the input, which sets *ended. After WH_INVALID the editor can go on. */
wh_status editor_read(editor *e, FILE *to, bool *ended);

/* Forgets what was typed ahead. */
void editor_flush(editor *e);

#endif
