/* An answer's text: stop strings across tokens, and characters across tokens. */
#include <stdio.h>

#include "engine/answer_text.h"
#include "scratch_folder.h"
#include "tokenizer_file.h"

#define IDS(...) ((const int32_t[]){__VA_ARGS__, -1})
#define STOPS(...) ((const char *const[]){__VA_ARGS__, NULL})

enum { PAD = ID_FIRST_ADDED, THINK };

/* Their ids start at ID_FIRST_ADDED. */
static wh_tokenizer *with_special_tokens(const char *const *spellings) {
    json_t *file = small_tokenizer_json("{'added_tokens': []}");
    for (; *spellings; spellings++)
        json_array_append_new(json_object_get(file, "added_tokens"),
                              json_pack("{ss sb sb sb sb sb}", "content", *spellings, "special", 1,
                                        "single_word", 0, "lstrip", 0, "rstrip", 0, "normalized",
                                        0));
    wh_tokenizer *tokenizer;
    assert_int_equal(open_tokenizer_json(file, &tokenizer), WH_OK);
    return tokenizer;
}

/* Pushes ids, the last with a finish reason. `expected` has each token's text and then a bar, or an
 * exclamation mark if a stop string ends it there. */
static void check(const int32_t *ids, wh_finish last, const char *const *stops,
                  const char *expected) {
    wh_tokenizer *tokenizer = with_special_tokens(STOPS("<pad>", "<think>"));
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

static void a_control_token_adds_no_text(void **state) {
    (void)state;
    check(IDS(PAD, 'a', THINK, PAD), WH_FINISH_LENGTH, NULL, "|a|<think>||");
    check(IDS(ID_CUT, PAD, 0xAA), WH_FINISH_LENGTH, NULL, "||歪|");
    check(IDS('x', 'a', PAD, 'b'), WH_FINISH_LENGTH, STOPS("ab"), "x|||!");
    check(IDS(PAD, 'x'), WH_FINISH_LENGTH, STOPS("a", "pad", ">x"), "|x|");
}

static void a_stop_string_may_spell_a_control_token(void **state) {
    (void)state;
    check(IDS(PAD, 'b'), WH_FINISH_LENGTH, STOPS("<pad>"), "!");
    check(IDS('a', PAD, 'b'), WH_FINISH_LENGTH, STOPS("<pa"), "a|!");
    check(IDS(ID_AB, PAD, 'c', 'd'), WH_FINISH_LENGTH, STOPS("b<pad>c"), "a||!");
    check(IDS('b', PAD, PAD, 'c'), WH_FINISH_LENGTH, STOPS("b<pad>c"), "|||bc|");
    check(IDS('b', PAD), WH_FINISH_LENGTH, STOPS("b<pad>c"), "|b|");
    check(IDS('a', PAD), WH_FINISH_LENGTH, STOPS("ab", "<pad>"), "|a!");
}

static void assert_control(const char *const *spellings, bool expected) {
    wh_tokenizer *tokenizer = with_special_tokens(spellings);
    for (int i = 0; spellings[i]; i++)
        if (wh_is_control_token(tokenizer, ID_FIRST_ADDED + i) != expected)
            fail_msg("%s", spellings[i]);
    wh_tokenizer_destroy(tokenizer);
}

static void think_and_tool_tags_are_not_control_tokens(void **state) {
    (void)state;
    assert_control(STOPS("<|im_start|>", "<|end|>", "<s>", "[INST]", "<|eot_id|>", "<unk>",
                         "<start_of_turn>", "<｜begin▁of▁sentence｜>", "<|vision_pad|>"),
                   true);
    assert_control(STOPS("</think>", "[THINK]", "<tool_call>", "[TOOL_CALLS]", "[ARGS]",
                         "[CALL_ID]", "<｜tool▁sep｜>", "｜DSML｜", "<|python_tag|>", "<arg_key>",
                         "</arg_value>", "<channel|>", "<|\"|>", "<|START_ACTION|>",
                         "<|inner_suffix|>"),
                   false);
    assert_control(STOPS("<|start|>", "<|channel|>", "<|message|>", "<|end|>"), false);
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
        cmocka_unit_test(a_control_token_adds_no_text),
        cmocka_unit_test(a_stop_string_may_spell_a_control_token),
        cmocka_unit_test(think_and_tool_tags_are_not_control_tokens),
        cmocka_unit_test(only_a_chat_reply_loses_the_space_that_a_decoder_strips),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
