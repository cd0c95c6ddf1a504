/* Builds the small tokenizer.json, with an alphabet that shares nothing with the library's. */
#include "tokenizer_file.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <utf8proc.h>

#include <cmocka.h>

static json_t *parse(const char *text) {
    char *copy = strdup(text);
    for (char *quote = copy; (quote = strchr(quote, '\''));) *quote = '"';
    json_t *json = json_loads(copy, 0, NULL);
    free(copy);
    assert_non_null(json);
    return json;
}

json_t *small_tokenizer_json(const char *changes) {
    json_t *file = parse("{'pre_tokenizer': {'type': 'ByteLevel', 'add_prefix_space': false},"
                         " 'decoder': {'type': 'ByteLevel'},"
                         " 'model': {'vocab': {'ab': 256, 'abc': 257, 'aa': 258, 'æŃ': 259},"
                         "           'merges': ['a b', ['ab', 'c'], 'a a']}}");
    json_t *vocab = json_object_get(json_object_get(file, "model"), "vocab");
    for (int byte = 0, next_code = 256; byte < 256; byte++) {
        bool printable = (byte > ' ' && byte <= '~') || (byte > 0xA0 && byte != 0xAD);
        uint8_t text[5] = {0};
        utf8proc_encode_char(printable ? byte : next_code++, text);
        json_object_set_new(vocab, (char *)text, json_integer(byte));
    }
    json_t *changed = parse(changes);
    json_object_update_recursive(file, changed);
    json_decref(changed);
    return file;
}

wh_status open_tokenizer_json(json_t *file, wh_tokenizer **tokenizer) {
    char path[] = "/tmp/tokenizer-XXXXXX";
    int descriptor = mkstemp(path);
    assert_true(descriptor >= 0);
    close(descriptor);
    assert_int_equal(json_dump_file(file, path, 0), 0);
    json_decref(file);
    wh_status status = wh_tokenizer_open(path, tokenizer);
    unlink(path);
    if (status != WH_OK) assert_non_null(strstr(wh_last_error(), path));
    return status;
}
