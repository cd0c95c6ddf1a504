/* A tokenizer.json's vocab and merges have a reader of their own, which must read JSON as others
 * do. */
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "scratch_folder.h"
#include "writehead/tokenizer.h"

#define DECODER "'decoder':{'type':'Fuse'}"
#define MODEL(vocab, merges) "{" DECODER ",'model':{'vocab':{" vocab "},'merges':[" merges "]}}"
#define VOCAB "'a':0,'b':1,'ab':7"

/* JSON is written with ' for ". */
static wh_status open_text(const char *text, size_t length, wh_tokenizer **tokenizer) {
    char copy[512];
    for (size_t i = 0; i < length; i++) copy[i] = text[i] == '\'' ? '"' : text[i];
    scratch_write("tokenizer.json", copy, length);
    return wh_tokenizer_open("tokenizer.json", tokenizer);
}

/* The second time, the tokenizer remembers which words are whole tokens. */
static void assert_ids(const char *file, const char *text, const int32_t *expected, size_t count) {
    wh_tokenizer *tokenizer;
    if (open_text(file, strlen(file), &tokenizer) != WH_OK)
        fail_msg("%s: %s", file, wh_last_error());
    for (int time = 0; time < 2; time++) {
        int32_t *ids;
        size_t found;
        assert_int_equal(wh_tokenizer_encode(tokenizer, text, strlen(text), false, &ids, &found),
                         WH_OK);
        assert_int_equal(found, count);
        assert_memory_equal(ids, expected, count * sizeof *ids);
        free(ids);
    }
    wh_tokenizer_destroy(tokenizer);
}

static void every_spelling_of_a_file_gives_the_same_ids(void **state) {
    (void)state;
    static const char *const files[] = {
        MODEL(VOCAB, "'a b'"),
        MODEL("'\\u0061' : -0 , 'ab':7\r\n,\t'b':1, '\\\\':2, '\\'':3, '\\u0000':4",
              " [ 'a' , '\\u0062' ] "),
        MODEL(VOCAB, "'#version: 0.2','a\\u0020b'"),
        "\xEF\xBB\xBF \r\n" MODEL(VOCAB, "'a b'") "\r\n",
        "{'model':{'merges':['a b'],'\\u0076ocab':{" VOCAB "}}," DECODER "}",
        "{'x':[NaN,{'model':'}'},99999999999999999999],'vocab':{'a':5}," DECODER
        ",'model':{'y':Infinity,'vocab':{" VOCAB "},'merges':['a b']}}",
        /* Of two equal keys, the last counts. */
        MODEL("'ab':1,'b':null," VOCAB, "'a b'"),
        "{'model':{'vocab':{'c':0},'merges':['c c']}," DECODER
        ",'model':{'vocab':{'d':1},'merges':[3],'vocab':{" VOCAB "},'merges':['a b']}}",
    };
    for (size_t i = 0; i < WH_COUNT(files); i++) assert_ids(files[i], "bab", (int32_t[]){1, 7}, 2);
}

static void word_that_is_a_token_still_follows_the_merges(void **state) {
    (void)state;
    assert_ids(MODEL(VOCAB, "'a b'"), "ab", (int32_t[]){7}, 1);
    assert_ids(MODEL(VOCAB, ""), "ab", (int32_t[]){0, 1}, 2);
    assert_ids(MODEL("'a':0,'ab':7", ""), "ab", (int32_t[]){0}, 1);
}

static void faults_in_the_syntax_are_refused_with_their_line(void **state) {
    (void)state;
    static const char *const files[] = {
        "\n" MODEL(VOCAB ",", ""),   "\n" MODEL("," VOCAB, ""),      "\n" MODEL("'a':01,'b':2", ""),
        "\n" MODEL("'a' 1", ""),     "\n" MODEL("'a':1 'b':2", ""),  "\n" MODEL("1:1", ""),
        "\n" MODEL("'\t':1", ""),    "\n" MODEL("'\xC3':1", ""),     "\n" MODEL("'\\q':1", ""),
        "\n" MODEL(VOCAB, "'a b',"), "\n" MODEL(VOCAB, "['a' 'b']"), "\n" MODEL(VOCAB, "['a','b'}"),
        "\n" MODEL(VOCAB, "") "x",
    };
    wh_tokenizer *tokenizer;
    for (size_t i = 0; i < WH_COUNT(files); i++)
        assert_refused(open_text(files[i], strlen(files[i]), &tokenizer), WH_CORRUPT,
                       "line 2: not valid JSON");
}

static void file_that_is_cut_anywhere_is_refused(void **state) {
    (void)state;
    static const char file[] = MODEL(VOCAB, "'a b',['a','b']");
    wh_tokenizer *tokenizer;
    for (size_t length = 1; length < strlen(file); length++)
        assert_refused(open_text(file, length, &tokenizer), WH_CORRUPT, "cut short");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(every_spelling_of_a_file_gives_the_same_ids),
        SCRATCH_TEST(word_that_is_a_token_still_follows_the_merges),
        SCRATCH_TEST(faults_in_the_syntax_are_refused_with_their_line),
        SCRATCH_TEST(file_that_is_cut_anywhere_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
