/* Spells bytes as ByteLevel does: a printable Latin-1 byte is its own character, and the other 68
 * count up from U+0100. */
#include "tokenizer/bpe.h"

enum { SOFT_HYPHEN = 0xAD, FIRST_LOW = 0x100, FIRST_HIGH = FIRST_LOW + ' ' + 1 };

static int32_t code_of(uint8_t byte) {
    if (byte <= ' ') return FIRST_LOW + byte;
    if (byte >= 0x7F && byte <= 0xA0) return FIRST_HIGH + byte - 0x7F;
    return byte == SOFT_HYPHEN ? WH_BYTE_LEVEL_END - 1 : byte;
}

/* For a character that spells no byte, a byte whose code_of is another character. */
static uint8_t byte_of(int32_t code) {
    if (code == WH_BYTE_LEVEL_END - 1) return SOFT_HYPHEN;
    return code >= FIRST_HIGH ? code - FIRST_HIGH + 0x7F : code;
}

wh_status wh_byte_level_encode(wh_span bytes, wh_list *text) {
    WH_TRY(wh_list_reserve(text, 2 * bytes.length));
    uint8_t *out = (uint8_t *)text->data + text->bytes;
    for (size_t i = 0; i < bytes.length; i++) {
        int32_t code = code_of(bytes.data[i]);
        if (code < 0x80) *out++ = code;
        else out += utf8proc_encode_char(code, out);
    }
    text->bytes = out - (uint8_t *)text->data;
    return WH_OK;
}

size_t wh_byte_level_decode(wh_span text, char *bytes) {
    size_t count = 0;
    for (size_t offset = 0; offset < text.length;) {
        int32_t code = wh_utf8_next(text, &offset);
        uint8_t byte = byte_of(code);
        if (code_of(byte) != code) {
            memcpy(bytes, text.data, text.length);
            return text.length;
        }
        bytes[count++] = (char)byte;
    }
    return count;
}
