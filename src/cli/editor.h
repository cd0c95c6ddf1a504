/* chat's line editor, on standard input's terminal. There is one at a time. */
#ifndef WH_CLI_EDITOR_H
#define WH_CLI_EDITOR_H

#include <signal.h>
#include <wchar.h>

#include "tokenizer/text.h"

/* ---- Line editing and history, by libedit (editor.c) ---- */

typedef struct editor editor;

/* From now until it is closed, what is typed waits unseen for the next editor_read. The caller
 * closes *e even after a failure, and sets *interrupted at SIGINT. */
wh_status editor_open(const volatile sig_atomic_t *interrupted, size_t max_characters, editor **e);
void editor_close(editor *e);

/* Prompts for a message, and appends it to `to` in UTF-8. It appends nothing once *interrupted is
 * set, or at the end of the input, which sets *ended. After WH_INVALID the editor can go on. */
wh_status editor_read(editor *e, wh_list *to, bool *ended);

/* Forgets what was typed ahead. */
void editor_flush(editor *e);

/* ---- The terminal's bytes as text and keys; no escape sequence is text (keyboard.c) ---- */

typedef enum key_kind {
    KEY_NONE, /* a key that means nothing here, a signal, or no key yet */
    KEY_TEXT, /* a character, or all of a paste */
    KEY_ENTER,
    KEY_EDIT,
    KEY_END, /* of the input */
} key_kind;

/* A KEY_EDIT is one control character: Emacs's, such as Ctrl-A for Home, or one of these. */
#define KEYBOARD_DELETE L"\034"
#define KEYBOARD_WORD_LEFT L"\035"
#define KEYBOARD_WORD_RIGHT L"\036"
#define KEYBOARD_DELETE_WORD L"\030"

/* The caller sets the first three fields, zeroes the rest, and frees text.data. */
typedef struct keyboard {
    int fd;
    size_t max_characters;                    /* in one text; a longer one is an error */
    const volatile sig_atomic_t *interrupted; /* reading stops once it is not 0 */

    /* The latest key's characters, with a NUL. A byte that is not UTF-8 stands as the surrogate
     * 0xDC00 + byte, so that it can be seen and deleted, and is refused if it stays. */
    const wchar_t *value;
    wh_status status; /* of the first failure, after which the text is incomplete */

    wh_list text;
    uint8_t buffer[4096];
    size_t begin, end;  /* what is unread in the buffer */
    size_t typed_ahead; /* the bytes to come that were typed before the prompt */
    bool after_cr, enter_is_next, ended;
} keyboard;

/* Takes over what was typed while the terminal still edited lines itself. */
void keyboard_start(keyboard *k);

/* Call before a prompt. Each line that is waiting by now was typed, and is no part of a paste. */
void keyboard_note_prompt(keyboard *k);

/* Forgets what has been read ahead, as the terminal does at Ctrl-C. */
void keyboard_flush(keyboard *k);

/* Waits for the next key. In a text, each CR, LF or CRLF is one \n. */
key_kind keyboard_read(keyboard *k);

/* ---- The terminal's modes, restored whenever the program stops or ends (terminal.c) ---- */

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
