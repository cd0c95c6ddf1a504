/* Encoding with a small tokenizer, where the right ids can be read off. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "tokenizer_file.h"

#include <cmocka.h>

#define FLAGS(word, strip, normalized)                                                             \
    "'single_word': " #word ", 'lstrip': " #strip ", 'rstrip': " #strip                            \
    ", 'normalized': " #normalized

static const char every_stage[] =
    "{'normalizer': {'type': 'NFC'},"
    " 'added_tokens': [{'content': '<s>', " FLAGS(
        false, true,
        false) "},"
               "                  {'content': '<s>>', " FLAGS(
                   false, false,
                   false) "},"
                          "                  {'content': 'ée', " FLAGS(
                              true, false,
                              true) "}],"
                                    " 'pre_tokenizer': {'type': 'Sequence', 'pretokenizers': ["
                                    "     {'type': 'Split', 'pattern': {'Regex': '(?:xy|z)+'}, "
                                    "'behavior': 'Removed', 'invert': false},"
                                    "     {'type': 'Digits', 'individual_digits': true},"
                                    "     {'type': 'ByteLevel', 'add_prefix_space': true}]},"
                                    " 'post_processor': {'type': 'TemplateProcessing', "
                                    "'special_tokens': {'s': {'ids': [1]}},"
                                    "     'single': [{'SpecialToken': {'id': 's'}}, {'Sequence': "
                                    "{'id': 'A'}}]}}";

static wh_tokenizer *open_small(const char *changes) {
    wh_tokenizer *tokenizer = NULL;
    assert_int_equal(open_tokenizer_json(small_tokenizer_json(changes), &tokenizer), WH_OK);
    return tokenizer;
}

static void assert_encodes(const wh_tokenizer *tokenizer, const char *text, const int32_t *expected,
                           size_t bytes) {
    int32_t *ids;
    size_t count;
    assert_int_equal(wh_tokenizer_encode(tokenizer, text, strlen(text), true, &ids, &count), WH_OK);
    assert_int_equal(count * sizeof *ids, bytes);
    assert_memory_equal(ids, expected, bytes);
    free(ids);
}

#define ASSERT_IDS(tokenizer, text, ...)                                                           \
    assert_encodes(tokenizer, text, (int32_t[]){__VA_ARGS__}, sizeof((int32_t[]){__VA_ARGS__}))

static void earliest_merge_wins_and_then_the_leftmost(void **state) {
    (void)state;
    wh_tokenizer *tokenizer = open_small("{}");
    ASSERT_IDS(tokenizer, "aabc", 'a', ID_ABC);
    ASSERT_IDS(tokenizer, "aaa", ID_AA, 'a');
    ASSERT_IDS(tokenizer, "ab a", ID_AB, ' ', 'a');
    assert_encodes(tokenizer, "", (int32_t[]){0}, 0);
    wh_tokenizer_destroy(tokenizer);
}

static void every_stage_takes_its_turn(void **state) {
    (void)state;
    wh_tokenizer *tokenizer = open_small(every_stage);
    ASSERT_IDS(tokenizer, "", 1);
    ASSERT_IDS(tokenizer, "azb12", 1, ' ', 'a', ' ', 'b', ' ', '1', ' ', '2');
    ASSERT_IDS(tokenizer, "\u2003 <s>\n<s>>", 1, ID_FIRST_ADDED, ID_FIRST_ADDED + 1);
    ASSERT_IDS(tokenizer, "e\u0301e", 1, ID_FIRST_ADDED + 2);
    ASSERT_IDS(tokenizer, "e\u0301ef", 1, ' ', 0xC3, 0xA9, 'e', 'f');
    ASSERT_IDS(tokenizer, "d\u0307\u0323", 1, ' ', 0xE1, 0xB8, 0x8D, 0xCC, 0x87);
    wh_tokenizer_destroy(tokenizer);
}

static void long_runs_are_encoded(void **state) {
    (void)state;
    enum { REPEATS = 200000 };
    static const struct {
        const char *unit;
        size_t ids;
    } rows[] = {{"a", 2 + REPEATS / 2},
                {" ", 1 + REPEATS},
                {"xyz", 1},
                {" <s> ", 1 + REPEATS},
                {"\u0301\u0323", 2 + 4 * REPEATS}};
    wh_tokenizer *tokenizer = open_small(every_stage);
    for (size_t row = 0; row < WH_COUNT(rows); row++) {
        size_t unit = strlen(rows[row].unit), count;
        char *text = malloc(unit * REPEATS);
        for (size_t i = 0; i < REPEATS; i++) memcpy(text + i * unit, rows[row].unit, unit);
        int32_t *ids;
        assert_int_equal(wh_tokenizer_encode(tokenizer, text, unit * REPEATS, true, &ids, &count),
                         WH_OK);
        assert_int_equal(count, rows[row].ids);
        free(ids);
        free(text);
    }
    wh_tokenizer_destroy(tokenizer);
}

static void assert_fails(const wh_tokenizer *tokenizer, const char *text, size_t length,
                         wh_status status, const char *message) {
    int32_t *ids = NULL;
    size_t count = 7;
    assert_int_equal(wh_tokenizer_encode(tokenizer, text, length, true, &ids, &count), status);
    assert_non_null(strstr(wh_last_error(), message));
    assert_null(ids);
    assert_int_equal(count, 7);
}

static void bad_text_is_refused_with_its_cause(void **state) {
    (void)state;
    static const char *const texts[] = {"é\x80",      "é\xC0\xAF",     "é\xE6\xAD",
                                        "é\xE6\xAD ", "é\xED\xA0\x80", "é\xF4\x90\x80\x80"};
    wh_tokenizer *tokenizer = open_small("{}");
    for (size_t i = 0; i < WH_COUNT(texts); i++)
        assert_fails(tokenizer, texts[i], strlen(texts[i]), WH_INVALID, "byte offset 2 ");
    assert_fails(tokenizer, "", (1 << 30) + 1, WH_INVALID, "the limit is 1073741824");
    assert_fails(tokenizer, NULL, 1, WH_INVALID, "text is NULL");
    wh_tokenizer_destroy(tokenizer);
}

static void missing_unknown_token_fails_only_when_needed(void **state) {
    (void)state;
    wh_tokenizer *tokenizer =
        open_small("{'pre_tokenizer': null, 'model': {'unk_token': '<unk>'}}");
    ASSERT_IDS(tokenizer, "ab", ID_AB);
    assert_fails(tokenizer, "a漢", 4, WH_CORRUPT, "unk_token");
    wh_tokenizer_destroy(tokenizer);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(earliest_merge_wins_and_then_the_leftmost),
        cmocka_unit_test(every_stage_takes_its_turn),
        cmocka_unit_test(long_runs_are_encoded),
        cmocka_unit_test(bad_text_is_refused_with_its_cause),
        cmocka_unit_test(missing_unknown_token_fails_only_when_needed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
