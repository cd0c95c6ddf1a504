/* Turns a terminal's bytes into text and keys. No control code or escape sequence is text. */
#ifndef WH_CLI_KEYBOARD_H
#define WH_CLI_KEYBOARD_H

#include <signal.h>
#include <wchar.h>

#include "tokenizer/text.h"

typedef enum key_kind {
    KEY_NONE, /* a key that means nothing here, or a signal */
    KEY_TEXT, /* a character, or all of a paste */
    KEY_ENTER,
    KEY_EDIT,
    KEY_END, /* of the input */
} key_kind;

/* A KEY_EDIT is one control character: its own in Emacs, such as Ctrl-A for Home, or one of these.
 */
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

#endif
