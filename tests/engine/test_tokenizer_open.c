/* Files that are broken or ask for what is not implemented. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "tokenizer_file.h"

#include <cmocka.h>

#define SPLIT(regex)                                                                               \
    "{'pre_tokenizer': {'type': 'Split', 'behavior': 'Isolated', 'invert': false, 'pattern': "     \
    "{'Regex': '" regex "'}}}"
#define TEMPLATE(single, ids)                                                                      \
    "{'type': 'TemplateProcessing', 'single': [" single "], 'special_tokens': {'s': {'ids': [" ids \
    "]}}}"
#define TEXT "{'Sequence': {'id': 'A'}}"
#define SPECIAL "{'SpecialToken': {'id': 's'}}"
#define BYTE_LEVEL "{'type': 'ByteLevel', 'add_prefix_space': true}"
#define REPLACE(from, to)                                                                          \
    "{'type': 'Replace', 'pattern': {'String': '" from "'}, 'content': '" to "'}"
#define DECODERS(list) "{'decoder': {'type': 'Sequence', 'decoders': [" list "]}}"
#define FUSE "{'type': 'Fuse'}"
#define STRIP(stop) "{'type': 'Strip', 'content': ' ', 'start': 1, 'stop': " stop "}"

typedef struct refusal {
    const char *changes, *message;
} refusal;

static void assert_refused(json_t *file, wh_status status, const char *message) {
    wh_tokenizer *tokenizer = NULL;
    wh_status got = open_tokenizer_json(file, &tokenizer);
    if (got != status || !strstr(wh_last_error(), message))
        fail_msg("expected %d and \"%s\"; got %d and \"%s\"", status, message, got,
                 wh_last_error());
    assert_null(tokenizer);
}

static void assert_all_refused(const refusal *rows, size_t count, wh_status status) {
    for (size_t i = 0; i < count; i++)
        assert_refused(small_tokenizer_json(rows[i].changes), status, rows[i].message);
}

static void unimplemented_parts_are_refused_by_name(void **state) {
    (void)state;
    static const refusal rows[] = {
        {"{'model': {'type': 'Unigram'}}", "model Unigram"},
        {"{'model': {'dropout': 0.1}}", "dropout"},
        {"{'model': {'continuing_subword_prefix': '##'}}", "continuing_subword_prefix"},
        {"{'model': {'end_of_word_suffix': '</w>'}}", "end_of_word_suffix"},
        {"{'normalizer': {'type': 'Sequence', 'normalizers': [{'type': 'NFC'}, {'type': "
         "'Strip'}]}}",
         "normalizer Strip"},
        {"{'normalizer': {'type': 'Replace', 'pattern': {'Regex': ' +'}}}", "Replace with a Regex"},
        {"{'normalizer': " REPLACE("", "x") "}", "empty String"},
        {"{'normalizer': " REPLACE("x", "0123456789abcdef") "}", "16 bytes"},
        {"{'pre_tokenizer': {'type': 'Whitespace'}}", "pre_tokenizer Whitespace"},
        {"{'pre_tokenizer': {'type': 'Metaspace', 'add_prefix_space': true, 'prepend_scheme': "
         "'odd'}}",
         "prepend_scheme odd"},
        {"{'pre_tokenizer': {'type': 'Punctuation', 'behavior': 'Odd'}}", "behavior Odd"},
        {"{'pre_tokenizer': {'type': 'Sequence', 'pretokenizers': [" BYTE_LEVEL "," BYTE_LEVEL
         "]}}",
         "second ByteLevel"},
        {"{'post_processor': {'type': 'RobertaProcessing'}}", "post_processor RobertaProcessing"},
        {"{'post_processor': " TEMPLATE(TEXT "," TEXT, "") "}", "text 2 times"},
        {"{'post_processor': {'type': 'Sequence', 'processors': [" TEMPLATE(TEXT, "") "," TEMPLATE(
             TEXT, "") "]}}",
         "second TemplateProcessing"},
        {"{'decoder': {'type': 'WordPiece'}}", "decoder WordPiece"},
        {"{'decoder': null}", "without a decoder"},
        {DECODERS(FUSE "," REPLACE("a", "b")), "Replace is not supported in this place"},
        {DECODERS(FUSE "," BYTE_LEVEL), "ByteLevel is not supported in this place"},
        {DECODERS(BYTE_LEVEL "," FUSE), "Fuse is not supported in this place"},
        {DECODERS(STRIP("0")), "Strip is not supported in this place"},
        {DECODERS(FUSE "," STRIP("1")), "Strip with a stop"},
    };
    assert_all_refused(rows, WH_COUNT(rows), WH_UNSUPPORTED);
}

static void regex_syntax_that_pcre2_reads_differently_is_refused(void **state) {
    (void)state;
    static const refusal rows[] = {
        {SPLIT("\\\\w+"), "syntax \\w "},          {SPLIT("\\\\h"), "syntax \\h "},
        {SPLIT("\\\\xE9"), "syntax \\xE9 "},       {SPLIT("\\\\x{41"), "syntax \\x{41 "},
        {SPLIT("\\\\p{Han}"), "syntax \\p{Han} "}, {SPLIT("\\\\p{L"), "syntax \\p{L "},
        {SPLIT("\\\\p"), "syntax \\p "},           {SPLIT("[\\\\P{L}]"), "syntax \\P{L} "},
        {SPLIT("[a-z&&b]"), "syntax && "},         {SPLIT("[[:alpha:]]"), "syntax [: "},
        {SPLIT("a{1,3}+"), "syntax {1,3}+ "},      {SPLIT("a{2}?"), "syntax {2}? "},
        {SPLIT("a{,2}"), "syntax {,2} "},          {SPLIT("(?m)."), "syntax (?m) "},
        {SPLIT("(?i:ss)"), "syntax (?i:ss) "},     {SPLIT("(?i:é)"), "syntax (?i: "},
    };
    assert_all_refused(rows, WH_COUNT(rows), WH_UNSUPPORTED);
}

static void broken_parts_are_named(void **state) {
    (void)state;
    static const refusal rows[] = {
        {"{'model': null}", "model must be an object"},
        {"{'model': {'vocab': []}}", "needs a vocab"},
        {"{'model': {'vocab': {'x': -1}}}", "id of \"x\""},
        {"{'model': {'vocab': {'x': 4294967296}}}", "id of \"x\""},
        {"{'model': {'vocab': {'xyz': 256}}}", "second token with the id 256"},
        {"{'model': {'unk_token': 3}}", "unk_token"},
        {"{'model': {'merges': {}}}", "list of merges"},
        {"{'model': {'merges': ['a b', 'abc']}}", "merges[1]: it must be two tokens"},
        {"{'model': {'merges': ['a b c']}}", "merges[0]: it must be two tokens"},
        {"{'model': {'merges': [['a', 1]]}}", "merges[0]: it must be two tokens"},
        {"{'model': {'merges': [7]}}", "merges[0]: it must be two tokens"},
        {"{'model': {'merges': ['b a']}}", "\"ba\" is not in the vocab"},
        {"{'added_tokens': {}}", "added_tokens must be a list"},
        {"{'added_tokens': [{'content': 'x'}]}", "single_word"},
        {"{'normalizer': {'type': 'Sequence'}}", "\"normalizers\""},
        {"{'pre_tokenizer': {'type': 'Metaspace', 'replacement': 'ab'}}", "one character"},
        {SPLIT("(a"), "missing closing parenthesis, in (a"},
        {SPLIT("a\\\\"), "does not compile"},
        {"{'post_processor': " TEMPLATE(SPECIAL "," TEXT, "-1") "}", "ids of s"},
        {"{'post_processor': " TEMPLATE("{'SpecialToken': {'id': 't'}}", "") "}", "no ids for t"},
        {"{'post_processor': " TEMPLATE("{'Sequence': {'id': 'B'}}", "") "}", "single[0]"},
    };
    assert_all_refused(rows, WH_COUNT(rows), WH_CORRUPT);
}

static void files_past_the_limits_are_refused(void **state) {
    (void)state;
    json_t *file = small_tokenizer_json("{}"), *stages = json_array();
    for (int i = 0; i < 33; i++)
        json_array_append_new(stages, json_pack("{ss}", "type", "Punctuation"));
    json_object_set_new(file, "pre_tokenizer",
                        json_pack("{ss so}", "type", "Sequence", "pretokenizers", stages));
    assert_refused(file, WH_UNSUPPORTED, "more than 32 stages");

    file = small_tokenizer_json("{}");
    json_object_set_new(file, "added_tokens",
                        json_pack("[{so}]", "content", json_sprintf("%1025s", "")));
    assert_refused(file, WH_UNSUPPORTED, "1025 bytes");
}

static void missing_file_is_not_found(void **state) {
    (void)state;
    wh_tokenizer *tokenizer = NULL;
    assert_int_equal(wh_tokenizer_open("/no/such/tokenizer.json", &tokenizer), WH_NOT_FOUND);
    assert_null(tokenizer);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(unimplemented_parts_are_refused_by_name),
        cmocka_unit_test(regex_syntax_that_pcre2_reads_differently_is_refused),
        cmocka_unit_test(broken_parts_are_named),
        cmocka_unit_test(files_past_the_limits_are_refused),
        cmocka_unit_test(missing_file_is_not_found),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
