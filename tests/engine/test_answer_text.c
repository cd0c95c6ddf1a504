/* An answer's text: stop strings across tokens, and characters across tokens. */
#include <stdio.h>

#include "engine/answer_text.h"
#include "scratch_folder.h"
#include "tokenizer_file.h"

#define IDS(...) ((const int32_t[]){__VA_ARGS__, -1})
#define STOPS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Pushes ids, the last with a finish reason. `expected` has each token's text and then a bar, or an
 * exclamation mark if a stop string ends it there. */
static void check(const int32_t *ids, wh_finish last, const char *const *stops,
                  const char *expected) {
    wh_tokenizer *tokenizer;
    assert_int_equal(open_tokenizer_json(small_tokenizer_json("{}"), &tokenizer), WH_OK);
    wh_request_desc request = {.stop_strings = stops};
    while (stops && stops[request.stop_string_count]) request.stop_string_count++;
    wh_answer_text *text;
    assert_int_equal(wh_answer_text_create(tokenizer, &request, &text), WH_OK);

    char shown[100];
    int length = 0;
    for (wh_event event = {0}; !event.finish && *ids >= 0; ids++) {
        event = (wh_event){.token = {ids[0]}, .finish = ids[1] < 0 ? last : WH_FINISH_NONE};
        assert_int_equal(wh_answer_text_push(text, &event), WH_OK);
        length += snprintf(shown + length, sizeof shown - length, "%.*s%c", (int)event.text_bytes,
                           event.text, event.finish == WH_FINISH_STOP_STRING ? '!' : '|');
    }
    assert_string_equal(shown, expected);
    wh_answer_text_destroy(text);
    wh_tokenizer_destroy(tokenizer);
}

static void a_stop_string_is_cut_out_wherever_the_tokens_divide_it(void **state) {
    (void)state;
    check(IDS('x', ID_ABC, 'd', ID_AB, 'e'), WH_FINISH_LENGTH, STOPS("bcda"), "x|a||!");
    check(IDS(ID_ABC, 'd'), WH_FINISH_LENGTH, STOPS("b"), "a!");
    check(IDS(ID_ABC, 'd'), WH_FINISH_LENGTH, STOPS("c", "bc"), "a!");
    check(IDS('a', 'a', 'a', 'b', 'c'), WH_FINISH_LENGTH, STOPS("aab"), "||a|!");
    check(IDS('x', 'y'), WH_FINISH_LENGTH, STOPS("y"), "x|!");
    check(IDS('x', ID_CUT, 0xAA, 'y'), WH_FINISH_LENGTH, STOPS("x歪"), "||!");
}

static void text_that_was_held_back_comes_once_it_cannot_be_a_stop_string(void **state) {
    (void)state;
    check(IDS(ID_AB, 'c', 'x'), WH_FINISH_LENGTH, STOPS("abcd"), "||abcx|");
    check(IDS(ID_AB, 'c'), WH_FINISH_LENGTH, STOPS("abcd"), "|abc|");
    check(IDS(ID_AB, 'c'), WH_FINISH_STOP_ID, STOPS("abc"), "|ab|");
    check(IDS('a', 0, 'b'), WH_FINISH_LENGTH, STOPS("ab"), "|a|b|"); /* %s ends at the NUL */
}

static void every_piece_is_whole_characters(void **state) {
    (void)state;
    check(IDS(ID_CUT, 0xAA, 'a'), WH_FINISH_LENGTH, NULL, "|歪|a|");
    check(IDS('a', ID_CUT), WH_FINISH_LENGTH, NULL, "a|\uFFFD|");
    check(IDS(ID_CUT, 0xAA), WH_FINISH_STOP_ID, NULL, "|\uFFFD|");
    check(IDS(ID_CUT, 0xAA, 'a'), WH_FINISH_LENGTH, STOPS("正"), "|歪|a|");
}

static void only_a_chat_reply_loses_the_space_that_a_decoder_strips(void **state) {
    (void)state;
    wh_tokenizer *tokenizer;
    json_t *file = small_tokenizer_json(
        "{'pre_tokenizer': null, 'model': {'vocab': {'▁a': 260}},"
        " 'decoder': {'type': 'Metaspace', 'replacement': '▁', 'prepend_scheme': 'always'}}");
    assert_int_equal(open_tokenizer_json(file, &tokenizer), WH_OK);
    for (int chat_reply = 0; chat_reply < 2; chat_reply++) {
        wh_request_desc request = {.chat_reply = chat_reply};
        wh_answer_text *text;
        wh_event event = {.token = {260}};
        assert_int_equal(wh_answer_text_create(tokenizer, &request, &text), WH_OK);
        assert_int_equal(wh_answer_text_push(text, &event), WH_OK);
        assert_int_equal(event.text_bytes, 2 - chat_reply);
        assert_memory_equal(event.text, chat_reply ? "a" : " a", event.text_bytes);
        wh_answer_text_destroy(text);
    }
    wh_tokenizer_destroy(tokenizer);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_stop_string_is_cut_out_wherever_the_tokens_divide_it),
        cmocka_unit_test(text_that_was_held_back_comes_once_it_cannot_be_a_stop_string),
        cmocka_unit_test(every_piece_is_whole_characters),
        cmocka_unit_test(only_a_chat_reply_loses_the_space_that_a_decoder_strips),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
