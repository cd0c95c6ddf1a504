/* The modes of standard input's terminal, which are put back whenever the program stops or ends. */
#ifndef WH_CLI_TERMINAL_H
#define WH_CLI_TERMINAL_H

#include <stdbool.h>

/* Remembers the modes that the terminal came with. */
void terminal_save_modes(void);

/* Keeps the modes that it has now for as long as the program runs in the foreground, and asks it,
 * through the descriptor `screen`, to mark pastes. A signal that already has a handler keeps it. */
void terminal_keep_modes(int screen);

/* Goes back to the saved modes for good. */
void terminal_restore_modes(void);

/* Whether the program has been stopped and continued since the last call. */
bool terminal_was_resumed(void);

#endif
