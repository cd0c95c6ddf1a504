/* Reads UTF-8, escape sequences and pastes from a terminal. */
#include "cli/editor.h"

#include <errno.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/ttydefaults.h>
#include <unistd.h>

#include "base/sizes.h"

enum { ESC = 0x1B, DEL = 0x7F, NO_BYTE = -1 };

/* How long to wait for a byte, in milliseconds. No wait is endless, since a signal that comes just
 * before one starts does not interrupt it. */
enum {
    IDLE_WAIT = 250,
    BURST_GAP = 20,     /* no one types this fast, so text so soon after Enter is a paste */
    PASTE_GAP = 100,    /* the same once a paste has begun, since it may arrive in parts */
    SEQUENCE_GAP = 500, /* within one key's bytes */
};

/* ---- Bytes ---- */

static void fail(keyboard *k, wh_status status) {
    if (k->status == WH_OK) k->status = status;
}

/* It reads nothing if the time runs out or a signal comes. */
static void fill(keyboard *k, int wait) {
    int ready = poll(&(struct pollfd){k->fd, POLLIN}, 1, wait);
    if (ready == 0 || *k->interrupted) return;
    ssize_t count = ready < 0 ? -1 : read(k->fd, k->buffer, sizeof k->buffer);
    if (count < 0 && (errno == EINTR || errno == EAGAIN)) return;
    if (count < 0) fail(k, WH_FAIL(WH_IO, "cannot read standard input: %s", strerror(errno)));
    k->ended = count <= 0;
    k->begin = 0;
    k->end = wh_max(count, 0);
}

static int take(keyboard *k) {
    if (k->typed_ahead) k->typed_ahead--;
    k->after_cr = k->buffer[k->begin] == '\r';
    return k->buffer[k->begin++];
}

/* The next byte, or NO_BYTE. A CR reads as \n, and the LF of a CRLF is skipped. */
static int peek(keyboard *k, int wait) {
    while (!*k->interrupted) {
        if (k->begin == k->end && !k->ended) fill(k, wait);
        if (k->begin == k->end) break;
        int byte = k->buffer[k->begin];
        if (byte != '\n' || !k->after_cr) return byte == '\r' ? '\n' : byte;
        take(k);
    }
    return NO_BYTE;
}

void keyboard_start(keyboard *k) {
    fill(k, 0);
    for (size_t i = 0; i < k->end; i++)
        if (!k->buffer[i]) k->buffer[i] = CTRL('D'); /* Linux has queued it as a NUL */
}

void keyboard_note_prompt(keyboard *k) {
    int waiting = 0;
    ioctl(k->fd, FIONREAD, &waiting);
    k->typed_ahead = k->end - k->begin + waiting;
}

void keyboard_flush(keyboard *k) {
    k->begin = k->end;
    k->typed_ahead = 0;
    k->enter_is_next = false;
}

/* ---- Escape sequences ---- */

typedef struct escape {
    char text[16]; /* what follows the ESC, cut short if need be */
} escape;

/* Takes the next byte of a sequence if it is printable ASCII, and otherwise gives 0. */
static int extend(keyboard *k, escape *s) {
    int byte = peek(k, SEQUENCE_GAP);
    if (byte < ' ' || byte >= DEL) return 0;
    size_t length = strlen(s->text);
    if (length < sizeof s->text - 1) s->text[length] = (char)byte;
    return take(k);
}

/* The forms are ECMA-48's, but rxvt ends some keys with $, and Linux's F1 is ESC [ [ A. */
static escape take_sequence(keyboard *k) {
    escape s = {0};
    take(k);
    int first = extend(k, &s), byte;
    if (first == '[' || first == 'O') {
        do byte = extend(k, &s);
        while (byte && ((byte < '@' && byte != '$') || strcmp(s.text, "[[") == 0));
    } else if (first == ']') { /* a string, up to a BEL or to ESC \, which are dropped in turn */
        while (extend(k, &s)) continue;
    } else if (first && first < '0') { /* a choice of character set, such as ESC ( B */
        extend(k, &s);
    } else if (!first && peek(k, 0) == DEL) {
        s.text[0] = (char)take(k);
    }
    return s;
}

static const wchar_t *editing_key(escape s) {
    static const struct {
        const wchar_t *key;
        const char *sequences[6];
    } keys[] = {
        {L"\020", {"[A", "OA"}},               /* Up is Ctrl-P */
        {L"\016", {"[B", "OB"}},               /* Down is Ctrl-N */
        {L"\006", {"[C", "OC"}},               /* Right is Ctrl-F */
        {L"\002", {"[D", "OD"}},               /* Left is Ctrl-B */
        {L"\001", {"[H", "OH", "[1~", "[7~"}}, /* Home is Ctrl-A */
        {L"\005", {"[F", "OF", "[4~", "[8~"}}, /* End is Ctrl-E */
        {L"\027", {"\177"}},                   /* Alt-Backspace is Ctrl-W */
        {KEYBOARD_DELETE, {"[3~"}},
        {KEYBOARD_WORD_RIGHT, {"f", "[1;5C", "[1;3C", "[5C", "Oc"}}, /* Alt-F, Ctrl- or Alt-Right */
        {KEYBOARD_WORD_LEFT, {"b", "[1;5D", "[1;3D", "[5D", "Od"}},
        {KEYBOARD_DELETE_WORD, {"d", "[3;5~"}},
    };
    for (size_t i = 0; i < WH_COUNT(keys); i++)
        for (const char *const *known = keys[i].sequences; *known; known++)
            if (strcmp(*known, s.text) == 0) return keys[i].key;
    return NULL;
}

/* ---- Text ---- */

static size_t text_length(const keyboard *k) { return k->text.bytes / sizeof(wchar_t); }

static void add(keyboard *k, wchar_t character) {
    if (k->status != WH_OK) return;
    if (text_length(k) < k->max_characters || !character)
        fail(k, wh_list_append(&k->text, &character, sizeof character));
    else
        fail(k, WH_FAIL(WH_INVALID, "a paste is over the limit of %zu characters", text_length(k)));
}

static bool is_text(int byte) {
    return byte == '\t' || byte == '\n' || (byte >= ' ' && byte != DEL);
}

/* The next byte must be text. */
static void take_character(keyboard *k) {
    char bytes[WH_UTF8_MAX] = {(char)take(k)};
    wh_span span = {bytes, 1};
    size_t length, offset = 0;
    while (wh_utf8_scan(span, &length) == WH_UTF8_CUT && (peek(k, SEQUENCE_GAP) & 0xC0) == 0x80)
        bytes[span.length++] = (char)take(k);
    if (wh_utf8_valid_length(span) < span.length) {
        while (offset < span.length) add(k, 0xDC00 + (uint8_t)bytes[offset++]);
        return;
    }
    int32_t code = wh_utf8_next(span, &offset);
    if (code < 0x80 || code > 0x9F) add(k, code == '\r' ? '\n' : code); /* not a C1 control */
}

/* After ESC [ 200 ~, which a terminal sends before a paste if it has been asked to. */
static void take_bracketed_paste(keyboard *k) {
    while (!k->ended && !*k->interrupted) {
        int byte = peek(k, IDLE_WAIT);
        if (is_text(byte)) take_character(k);
        else if (byte == ESC && strcmp(take_sequence(k).text, "[201~") == 0) return;
        else if (byte != ESC && byte != NO_BYTE) take(k);
    }
}

/* Text that arrives together. A line break in it is the Enter key unless more text follows. */
static void take_burst(keyboard *k) {
    int gap = BURST_GAP;
    for (int byte; is_text(byte = peek(k, text_length(k) > 1 ? gap : 0));) {
        if (byte != '\n') {
            take_character(k);
            continue;
        }
        bool was_typed = k->typed_ahead > 0;
        take(k);
        k->enter_is_next = was_typed || !is_text(peek(k, gap));
        if (k->enter_is_next) return;
        add(k, '\n');
        gap = PASTE_GAP;
    }
}

/* ---- Keys ---- */

static key_kind finish_text(keyboard *k, key_kind kind) {
    if (!k->text.bytes) return KEY_NONE;
    add(k, L'\0');
    k->value = k->text.data;
    return k->status == WH_OK ? kind : KEY_NONE;
}

static key_kind take_escaped_key(keyboard *k) {
    escape s = take_sequence(k);
    if (strcmp(s.text, "[200~") == 0) {
        take_bracketed_paste(k);
        return finish_text(k, KEY_TEXT);
    }
    k->value = editing_key(s);
    return k->value ? KEY_EDIT : KEY_NONE;
}

static key_kind take_control_key(keyboard *k) {
    int byte = take(k);
    if (byte != DEL && !strchr("ABDEFGHKLNPRTUWY", '@' + byte)) return KEY_NONE;
    add(k, byte);
    return finish_text(k, KEY_EDIT);
}

key_kind keyboard_read(keyboard *k) {
    k->text.bytes = 0;
    if (k->enter_is_next) {
        k->enter_is_next = false;
        return KEY_ENTER;
    }
    int byte = peek(k, IDLE_WAIT);
    if (byte == NO_BYTE) return k->ended ? KEY_END : KEY_NONE;
    if (byte == ESC) return take_escaped_key(k);
    if (!is_text(byte)) return take_control_key(k);
    take_burst(k);
    return finish_text(k, KEY_TEXT);
}
