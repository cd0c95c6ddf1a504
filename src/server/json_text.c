/* JSON's strings and numbers. The program keeps the C locale. */
#include "server/json_text.h"

#include <stdio.h>

#include "tokenizer/text.h"

static bool put_escape(struct evbuffer *buffer, uint8_t byte) {
    static const char escaped[] = "\"\\\b\f\n\r\t", names[] = "\"\\bfnrt";
    const char *found = byte ? strchr(escaped, byte) : NULL;
    if (found) return json_text_put(buffer, (char[]){'\\', names[found - escaped], '\0'});
    if (byte < ' ') return evbuffer_add_printf(buffer, "\\u%04X", byte) >= 0;
    return json_text_put(buffer, WH_UTF8_REPLACEMENT);
}

bool json_text_letters(struct evbuffer *buffer, wh_span text) {
    size_t done = 0;
    for (size_t at = 0, step; at < text.length; at += step) {
        uint8_t byte = text.data[at];
        bool whole = wh_utf8_scan(wh_span_slice(text, at, text.length), &step) == WH_UTF8_WHOLE;
        if (whole && byte >= ' ' && byte != '"' && byte != '\\') continue;
        if (evbuffer_add(buffer, text.data + done, at - done) != 0 || !put_escape(buffer, byte))
            return false;
        done = at + step;
    }
    return done == text.length || evbuffer_add(buffer, text.data + done, text.length - done) == 0;
}

bool json_text_string(struct evbuffer *buffer, wh_span text) {
    return json_text_put(buffer, "\"") && json_text_letters(buffer, text) &&
           json_text_put(buffer, "\"");
}

bool json_text_real(struct evbuffer *buffer, double number) {
    char text[32];
    snprintf(text, sizeof text, "%.17g", number);
    return json_text_put(buffer, text) && (strpbrk(text, ".e") || json_text_put(buffer, ".0"));
}

bool json_text_bytes(struct evbuffer *buffer, wh_span bytes) {
    bool written = json_text_put(buffer, "[");
    for (size_t i = 0; written && i < bytes.length; i++) {
        char text[sizeof ",255"] = "", *start = text + sizeof text - 1;
        unsigned rest = (uint8_t)bytes.data[i];
        do *--start = (char)('0' + rest % 10);
        while (rest /= 10);
        if (i) *--start = ',';
        written = json_text_put(buffer, start);
    }
    return written && json_text_put(buffer, "]");
}
