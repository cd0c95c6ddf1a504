/* Cuts a template into text and tags, and a tag into names, numbers, strings and symbols. */
#include <ctype.h>
#include <errno.h>
#include <stdlib.h>

#include "base/sizes.h"
#include "checkpoint/files.h"
#include "jinja/syntax.h"

#define DIGITS "0123456789"

/* Line ends become \n, and a BOM and one final line end go. */
wh_lexer wh_lexer_start(wh_vm *vm, wh_span source) {
    if (wh_utf8_valid_length(source) < source.length || memchr(source.data, 0, source.length))
        wh_vm_fail(vm, WH_CORRUPT, "the chat template is not UTF-8 text; save it as UTF-8");
    char *text = wh_vm_allocate(vm, source.length + 1, 1);
    size_t length = 0, first = wh_byte_order_mark_length(source.data, source.length);
    for (size_t i = first; i < source.length; i++) {
        if (source.data[i] == '\n' && i && source.data[i - 1] == '\r') continue;
        text[length++] = source.data[i] == '\r' ? '\n' : source.data[i];
    }
    if (length && text[length - 1] == '\n') text[length - 1] = '\0';
    return (wh_lexer){vm, text, text, text, .line = 1};
}

static void count_lines(wh_lexer *l) {
    for (; l->counted < l->at; l->counted++) l->line += *l->counted == '\n';
    l->vm->line = l->line;
}

static bool take(wh_lexer *l, const char *text) {
    size_t length = strlen(text);
    if (strncmp(l->at, text, length) != 0) return false;
    l->at += length;
    return true;
}

static int32_t take_character(wh_lexer *l) {
    size_t length = 0;
    int32_t code = wh_utf8_next((wh_span){l->at, WH_UTF8_MAX}, &length);
    l->at += length;
    return code;
}

static void skip_spaces(wh_lexer *l) {
    const char *end = l->at;
    while (*l->at && wh_unicode_is_python_space(take_character(l))) end = l->at;
    l->at = end;
}

/* What follows a tag's closing: `-` strips all white space, and a block loses one line end. */
static void trim_after(wh_lexer *l, char sign, bool is_block) {
    if (sign == '-') skip_spaces(l);
    else if (sign != '+' && is_block) take(l, "\n");
}

/* The text from `at` to a tag: `-` strips all white space, and a block loses its indentation. */
static wh_span trim_before(const wh_lexer *l, const char *tag) {
    wh_span text = {l->at, tag - l->at};
    if (!*tag || tag[2] == '+' || (tag[1] == '{' && tag[2] != '-')) return text;
    size_t end = text.length;
    for (size_t before = end; before; end = before) {
        int32_t code = wh_utf8_previous(text, &before);
        if (!wh_unicode_is_python_space(code) || (code == '\n' && tag[2] != '-')) break;
    }
    bool starts_line = l->at + end == l->start || (l->at + end)[-1] == '\n';
    return tag[2] == '-' || starts_line ? wh_span_slice(text, 0, end) : text;
}

static const char *find_tag(const char *text) {
    while (*(text = strchrnul(text, '{')) && !(text[1] && strchr("{%#", text[1]))) text++;
    return text;
}

static void skip_comment(wh_lexer *l) {
    const char *end = strstr(l->at, "#}");
    if (!end) wh_vm_fail(l->vm, WH_CORRUPT, "the comment is not closed");
    char sign = end > l->at ? end[-1] : '\0';
    l->at = end + 2;
    trim_after(l, sign, true);
}

static wh_lexeme next_outside(wh_lexer *l) {
    for (;;) {
        count_lines(l);
        if (!*l->at) return (wh_lexeme){LEXEME_END, "the end of the template"};
        const char *tag = find_tag(l->at);
        if (tag > l->at) {
            wh_value text = wh_string(l->vm, trim_before(l, tag), 0);
            l->at = tag;
            return (wh_lexeme){LEXEME_TEXT, "text", text};
        }
        l->at += tag[2] == '-' || tag[2] == '+' ? 3 : 2;
        if (tag[1] != '#') {
            l->closing = tag[1] == '{' ? "}}" : "%}";
            return (wh_lexeme){LEXEME_SYMBOL, tag[1] == '{' ? "{{" : "{%"};
        }
        skip_comment(l);
    }
}

static bool take_closing(wh_lexer *l) {
    bool is_block = *l->closing == '%';
    char sign = *l->at == '-' || (*l->at == '+' && is_block) ? *l->at : '\0';
    if (l->brackets || strncmp(l->at + (sign != 0), l->closing, 2) != 0) return false;
    l->at += sign ? 3 : 2;
    trim_after(l, sign, is_block);
    return true;
}

static int32_t take_digits(wh_lexer *l, int base, size_t least, size_t most) {
    char digits[9] = {0};
    size_t count = 0;
    while (count < most && (base == 8 ? *l->at >= '0' && *l->at < '8' : isxdigit((uint8_t)*l->at)))
        digits[count++] = *l->at++;
    long long code = strtoll(digits, NULL, base);
    if (count < least || code > 0x10FFFF || !utf8proc_codepoint_valid((int32_t)code))
        wh_vm_fail(l->vm, WH_CORRUPT, "an escape in a string names no character");
    return (int32_t)code;
}

/* After a backslash. One that starts no escape stands for itself. */
static int32_t take_escape(wh_lexer *l) {
    static const char names[] = "\\'\"abfnrtv", meanings[] = "\\'\"\a\b\f\n\r\t\v";
    if (*l->at == 'N' || (uint8_t)*l->at >= 0x80)
        wh_vm_fail(l->vm, WH_UNSUPPORTED, "\\N, or \\ before non-ASCII text, is not supported");
    if (take(l, "x")) return take_digits(l, 16, 2, 2);
    if (take(l, "u")) return take_digits(l, 16, 4, 4);
    if (take(l, "U")) return take_digits(l, 16, 8, 8);
    if (*l->at >= '0' && *l->at < '8') return take_digits(l, 8, 1, 3);
    const char *name = *l->at ? strchr(names, *l->at) : NULL;
    if (!name) return '\\';
    l->at++;
    return meanings[name - names];
}

static wh_lexeme take_string(wh_lexer *l) {
    const char quote[] = {*l->at++, '\0'};
    wh_value string = {STRING};
    while (!take(l, quote)) {
        if (!*l->at) wh_vm_fail(l->vm, WH_CORRUPT, "the string is not closed");
        if (take(l, "\\\n")) continue;
        wh_char character = take(l, "\\") ? take_escape(l) : take_character(l);
        *(wh_char *)wh_value_extend(l->vm, &string, 1) = character;
    }
    return (wh_lexeme){LEXEME_CONSTANT, "a string", string};
}

static wh_lexeme take_number(wh_lexer *l) {
    const char *after = l->at + strspn(l->at, DIGITS);
    bool is_real =
        l->at[-1] != '.' && /* as in pairs.0.1 */
        (tolower((uint8_t)*after) == 'e' || (*after == '.' && isdigit((uint8_t)after[1])));
    char *end;
    errno = 0;
    wh_value number = is_real ? wh_real(strtod(l->at, &end)) : wh_integer(strtoll(l->at, &end, 10));
    if (end == after && is_real) number = wh_integer(strtoll(l->at, &end, 10)); /* as in 1else */
    if (errno || (*end && strchr("_xXbB", *end)))
        wh_vm_fail(l->vm, WH_UNSUPPORTED, "only decimal numbers within 64 bits are supported");
    l->at = end;
    double value = number.kind == REAL ? number.real : (double)number.integer;
    if (value > l->vm->largest_number) l->vm->largest_number = value;
    return (wh_lexeme){LEXEME_CONSTANT, "a number", number};
}

static wh_lexeme take_name(wh_lexer *l) {
    const char *start = l->at;
    while (isalnum((uint8_t)*l->at) || *l->at == '_') l->at++;
    char *word = wh_vm_allocate(l->vm, l->at - start + 1, 1);
    return (wh_lexeme){LEXEME_NAME, memcpy(word, start, l->at - start)};
}

static wh_lexeme take_symbol(wh_lexer *l) {
    static const char *const symbols[] = {"**", "//", "==", "!=", "<=", ">=", "+", "-", "*",
                                          "/",  "%",  "~",  "<",  ">",  "=",  ".", ",", ":",
                                          "|",  "(",  ")",  "[",  "]",  "{",  "}"};
    for (size_t i = 0; i < WH_COUNT(symbols); i++) {
        if (!take(l, symbols[i])) continue;
        l->brackets += !!strchr("([{", *symbols[i]) - !!strchr(")]}", *symbols[i]);
        return (wh_lexeme){LEXEME_SYMBOL, symbols[i]};
    }
    const char *start = l->at;
    take_character(l);
    wh_vm_fail(l->vm, WH_CORRUPT, "unexpected %.*s", (int)(l->at - start), start);
}

static wh_lexeme next_inside(wh_lexer *l) {
    skip_spaces(l);
    count_lines(l);
    if (!*l->at) wh_vm_fail(l->vm, WH_CORRUPT, "the template ends before %s", l->closing);
    if (take_closing(l)) {
        wh_lexeme closing = {LEXEME_SYMBOL, l->closing};
        l->closing = NULL;
        return closing;
    }
    if (*l->at == '"' || *l->at == '\'') return take_string(l);
    if (isdigit((uint8_t)*l->at)) return take_number(l);
    return isalpha((uint8_t)*l->at) || *l->at == '_' ? take_name(l) : take_symbol(l);
}

wh_lexeme wh_lexer_next(wh_lexer *lexer) {
    wh_lexeme lexeme = lexer->closing ? next_inside(lexer) : next_outside(lexer);
    lexeme.line = lexer->line;
    return lexeme;
}
