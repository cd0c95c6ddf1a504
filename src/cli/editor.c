/* Feeds the keyboard's keys to libedit, which draws the line and keeps the history.
 *
 * libedit does not read the terminal itself: it knows nothing of pastes, and would take the end of
 * an unknown escape sequence for text. */
#include "cli/editor.h"

#include <errno.h>
#include <fcntl.h>
#include <histedit.h>
#include <locale.h>
#include <stdlib.h>
#include <sys/ttydefaults.h>
#include <unistd.h>

#include "base/memory.h"

enum {
    HISTORY_ENTRIES = 1000,
    DRAFT_CHARACTERS = 1024, /* all that libedit keeps of a line while it shows an older one */
};

#define REDRAW L"\037" /* a key that the keyboard never gives */

struct editor {
    EditLine *line;
    HistoryW *history;
    FILE *screen;
    keyboard keyboard;
    bool is_searching; /* after Ctrl-R, text is the pattern */
};

/* ---- Keys ---- */

static size_t length_of(const LineInfoW *line) { return line->lastchar - line->buffer; }

/* Puts text into the line all at once, since libedit may redraw the line for each key. */
static const wchar_t *insert(editor *e, const wchar_t *text) {
    if (el_winsertstr(e->line, text) != 0)
        e->keyboard.status = WH_FAIL(WH_NO_MEMORY, "out of memory for a message");
    return REDRAW;
}

/* A line break would end a search, and send what it has found. */
static const wchar_t *type(editor *e, const wchar_t *text) {
    if (!e->is_searching) return insert(e, text);
    return wcschr(text, '\n') ? NULL : text;
}

/* A backslash at the end makes Enter a line break. */
static const wchar_t *enter(editor *e) {
    const LineInfoW *line = el_wline(e->line);
    if (e->is_searching || !length_of(line) || line->lastchar[-1] != '\\') return L"\n";
    el_cursor(e->line, (int)(line->lastchar - line->cursor));
    el_wdeletestr(e->line, 1);
    return insert(e, L"\n");
}

/* libedit would cut a long unsent line short while it shows an older one, so that line is moved
 * into the history first. */
static void keep_long_draft(editor *e) {
    const LineInfoW *line = el_wline(e->line);
    size_t length = length_of(line);
    if (length < DRAFT_CHARACTERS) return;
    wchar_t *copy = wh_calloc(length + 1, sizeof *copy, "a message");
    if (!copy) return;
    wmemcpy(copy, line->buffer, length);
    HistEventW shown;
    if (history_w(e->history, &shown, H_CURR) != 0 || wcsncmp(shown.str, copy, length) != 0)
        history_w(e->history, &shown, H_ENTER, copy);
    free(copy);
    el_cursor(e->line, (int)(line->lastchar - line->cursor));
    el_wdeletestr(e->line, (int)length);
}

static const wchar_t *edit(editor *e, const wchar_t *key) {
    bool recalls = *key == CTRL('P') || *key == CTRL('N') || *key == CTRL('R');
    if (recalls && !e->is_searching) keep_long_draft(e);
    bool erases = *key == CTRL('H') || *key == CERASE;
    e->is_searching = *key == CTRL('R') || (e->is_searching && erases);
    return key;
}

/* What libedit is to read next, or NULL. Ctrl-C and failures end the line as Enter does. */
static const wchar_t *next_keys(editor *e) {
    keyboard *k = &e->keyboard;
    if (terminal_was_resumed()) el_set(e->line, EL_REFRESH);
    key_kind kind = keyboard_read(k);
    if (kind == KEY_END || k->status != WH_OK || *k->interrupted) return L"\n";
    el_resize(e->line);
    switch (kind) {
    case KEY_TEXT: return type(e, k->value);
    case KEY_ENTER: return enter(e);
    case KEY_EDIT: return edit(e, k->value);
    default: return NULL;
    }
}

/* ---- libedit's callbacks ---- */

static int read_key(EditLine *line, wchar_t *key) {
    void *e;
    el_get(line, EL_CLIENTDATA, &e);
    const wchar_t *keys = NULL;
    while (!keys) keys = next_keys(e);
    if (keys[1]) el_wpush(line, keys + 1);
    *key = keys[0];
    return 1;
}

static unsigned char redraw(EditLine *line, wint_t key) {
    (void)line, (void)key;
    return CC_REFRESH;
}

static const char *prompt(EditLine *line) {
    (void)line;
    return "> ";
}

/* ---- Opening ---- */

/* The line is drawn where it is typed, wherever the output goes. */
static FILE *open_screen(void) {
    bool is_writable = (fcntl(STDIN_FILENO, F_GETFL) & O_ACCMODE) == O_RDWR;
    int fd = is_writable ? dup(STDIN_FILENO) : open("/dev/stdin", O_WRONLY | O_NOCTTY);
    return fd < 0 ? NULL : fdopen(fd, "w");
}

static void configure(editor *e) {
    history_w(e->history, &(HistEventW){0}, H_SETSIZE, HISTORY_ENTRIES);
    history_w(e->history, &(HistEventW){0}, H_SETUNIQUE, 1);
    el_wset(e->line, EL_HIST, history_w, e->history);
    el_set(e->line, EL_CLIENTDATA, e);
    el_set(e->line, EL_PROMPT, prompt);
    el_set(e->line, EL_EDITOR, "emacs");
    el_wset(e->line, EL_GETCFN, read_key);
    el_wset(e->line, EL_ADDFN, L"redraw", L"Show the line", redraw);
    el_wset(e->line, EL_BIND, REDRAW, L"redraw", NULL);
    el_wset(e->line, EL_BIND, KEYBOARD_DELETE, L"ed-delete-next-char", NULL);
    el_wset(e->line, EL_BIND, KEYBOARD_WORD_LEFT, L"ed-prev-word", NULL);
    el_wset(e->line, EL_BIND, KEYBOARD_WORD_RIGHT, L"em-next-word", NULL);
    el_wset(e->line, EL_BIND, KEYBOARD_DELETE_WORD, L"em-delete-next-word", NULL);
    /* Bytes arrive as they were sent, both while a line is edited (-d) and between lines (-x). */
    el_set(e->line, EL_SETTY, "-d", "-icrnl", "-inlcr", NULL);
    el_set(e->line, EL_SETTY, "-x", "-icrnl", "-icanon", "-echo", "-iexten", NULL);
}

wh_status editor_open(const volatile sig_atomic_t *interrupted, size_t max_characters,
                      editor **opened) {
    editor *e = *opened = wh_calloc(1, sizeof *e, "a line editor");
    if (!e) return WH_NO_MEMORY;
    e->keyboard = (keyboard){STDIN_FILENO, max_characters, interrupted};
    e->screen = open_screen();
    if (!e->screen) return WH_FAIL(WH_IO, "cannot write to the terminal: %s", strerror(errno));
    setlocale(LC_CTYPE, "C.UTF-8"); /* messages are UTF-8 in any locale */
    const char *term = getenv("TERM");
    if (term && strcmp(term, "emacs") == 0) setenv("TERM", "dumb", 1); /* or libedit turns off */
    terminal_save_modes();
    e->history = history_winit();
    e->line = e->history ? el_init("writehead", stdin, e->screen, stderr) : NULL;
    if (!e->line) return WH_FAIL(WH_NO_MEMORY, "out of memory for a line editor");
    configure(e);
    terminal_keep_modes(fileno(e->screen));
    keyboard_start(&e->keyboard);
    return WH_OK;
}

void editor_close(editor *e) {
    if (!e) return;
    el_end(e->line);
    terminal_restore_modes();
    if (e->history) history_wend(e->history);
    if (e->screen) fclose(e->screen);
    free(e->keyboard.text.data);
    free(e);
}

/* ---- Reading ---- */

wh_status editor_read(editor *e, wh_list *to, bool *ended) {
    keyboard *k = &e->keyboard;
    k->status = WH_OK;
    e->is_searching = false;
    keyboard_note_prompt(k);
    terminal_was_resumed(); /* there is no line to draw again yet */
    if (!isatty(STDERR_FILENO)) fputs(prompt(e->line), stderr); /* for a program that drives us */
    const wchar_t *line = el_wgets(e->line, NULL);
    if (!line) fputc('\n', e->screen);
    *ended = !line || k->ended;
    if (*ended || k->status != WH_OK || *k->interrupted) return k->status;

    if (line[1]) history_w(e->history, &(HistEventW){0}, H_ENTER, line);
    for (; line[1]; line++) { /* all but the \n at its end */
        uint8_t bytes[WH_UTF8_MAX];
        WH_TRY(wh_list_append(to, bytes, utf8proc_encode_char(*line, bytes)));
    }
    return WH_OK;
}

void editor_flush(editor *e) { keyboard_flush(&e->keyboard); }
