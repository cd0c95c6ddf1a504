/* Reads a JSON file through jansson. */
#include "checkpoint/json_file.h"

#include <locale.h>
#include <string.h>

#include "checkpoint/files.h"

json_t *wh_json_parse(const char *text, size_t length, size_t flags, json_error_t *error) {
    /* jansson aborts on a real if the locale's decimal point has more than one byte. */
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    locale_t callers = uselocale(plain);
    json_t *value = json_loadb(text, length, flags, error);
    uselocale(callers);
    if (plain) freelocale(plain);
    return value;
}

static bool ends_word(char c) { return strchr(" \t\r\n,:[]{}\"", c) != NULL; }

/* The length of the string, the bare word or the one other byte that text starts with. */
static size_t token_length(const char *text, size_t left) {
    size_t length = 1;
    if (text[0] == '"') {
        while (length < left && text[length] != '"') length += text[length] == '\\' ? 2 : 1;
        return length < left ? length + 1 : left;
    }
    if (ends_word(text[0])) return 1;
    while (length < left && !ends_word(text[length])) length++;
    return length;
}

static bool is_word(const char *token, size_t length, const char *word) {
    return length == strlen(word) && memcmp(token, word, length) == 0;
}

static bool is_past_64_bits(const char *token, size_t length) {
    bool negative = token[0] == '-';
    const char *limit = negative ? "-9223372036854775808" : "9223372036854775807";
    for (size_t i = negative; i < length; i++)
        if (token[i] < '0' || token[i] > '9') return false;
    return length == strlen(limit) ? memcmp(token, limit, length) > 0 : length > strlen(limit);
}

/* Copies text, respelling the numbers that Python writes and jansson refuses. */
static void respell_numbers(const char *text, size_t length, FILE *copy) {
    for (size_t at = 0, step; at < length; at += step) {
        const char *token = text + at;
        step = token_length(token, length - at);
        bool quote = is_word(token, step, "Infinity") || is_word(token, step, "-Infinity") ||
                     is_word(token, step, "NaN");
        if (quote) fputc('"', copy);
        fwrite(token, 1, step, copy);
        if (quote) fputc('"', copy);
        if (is_past_64_bits(token, step)) fputs(".0", copy);
    }
}

static json_t *parse_as_python(const char *text, size_t length, json_error_t *error) {
    const size_t flags = JSON_ALLOW_NUL | JSON_DECODE_ANY;
    json_t *value = wh_json_parse(text, length, flags, error);
    if (value) return value;
    char *respelt = NULL;
    size_t respelt_length = 0;
    FILE *copy = open_memstream(&respelt, &respelt_length);
    if (!copy) return NULL;
    respell_numbers(text, length, copy);
    if (fclose(copy) == 0 && respelt_length > length)
        value = wh_json_parse(respelt, respelt_length, flags, error);
    free(respelt);
    return value;
}

json_t *wh_json_read_front(const char *text, size_t length, size_t *used) {
    size_t end = 0;
    for (int depth = 0; end < length && (end == 0 || depth > 0);
         end += token_length(text + end, length - end))
        depth += (text[end] == '{' || text[end] == '[') - (text[end] == '}' || text[end] == ']');
    *used = end;
    return parse_as_python(text, end, NULL);
}

static bool is_utf16(const wh_whole_file *file) {
    return wh_file_starts_with(file, "\xFF\xFE") || wh_file_starts_with(file, "\xFE\xFF") ||
           (file->bytes >= 2 && !file->data[0] != !file->data[1]);
}

static wh_status parse_object(const char *path, const wh_whole_file *file, json_t **object) {
    if (file->bytes > (size_t)WH_MAX_JSON_MIB << 20)
        return WH_FAIL(WH_UNSUPPORTED, "%s has %zu bytes; a JSON file may have at most %d MiB",
                       path, file->bytes, WH_MAX_JSON_MIB);
    if (is_utf16(file))
        return WH_FAIL(WH_CORRUPT, "%s is UTF-16 or UTF-32 text; save it as UTF-8", path);
    size_t mark = wh_byte_order_mark_length(file->data, file->bytes);
    json_error_t error;
    json_t *value = parse_as_python(file->data + mark, file->bytes - mark, &error);
    if (!value && json_error_code(&error) == json_error_premature_end_of_input)
        return WH_FAIL(WH_CORRUPT, "%s is cut short at line %d; delete it and download it again",
                       path, error.line);
    if (!value)
        return WH_FAIL(WH_CORRUPT, "%s, line %d: not valid JSON: %s", path, error.line, error.text);
    if (!json_is_object(value)) {
        json_decref(value);
        return WH_FAIL(WH_CORRUPT, "%s must hold a JSON object, in { and }", path);
    }
    *object = value;
    return WH_OK;
}

wh_status wh_json_read_text(const char *name, const char *text, json_t **object) {
    return parse_object(name, &(wh_whole_file){text, strlen(text)}, object);
}

wh_status wh_json_read_file(const char *path, json_t **object) {
    wh_whole_file file;
    WH_TRY(wh_file_read_whole(path, &file));
    wh_status status = parse_object(path, &file, object);
    wh_file_free(&file);
    return status;
}
