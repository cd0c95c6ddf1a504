/* The streaming decoder gives whole UTF-8, whatever the tokens hold. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "tokenizer_file.h"

#include <cmocka.h>

#define LOST "\uFFFD"

enum { ID_UNUSED = 299, ID_LAST };

typedef struct fixture {
    wh_tokenizer *tokenizer;
    wh_decoder *decoder;
} fixture;

static int set_up(void **state) {
    static fixture f;
    *state = &f;
    json_t *file = small_tokenizer_json("{'model': {'vocab': {'Ġ 漢': 300}}}");
    return open_tokenizer_json(file, &f.tokenizer) || wh_decoder_create(f.tokenizer, &f.decoder);
}

static int tear_down(void **state) {
    fixture *f = *state;
    wh_decoder_destroy(f->decoder);
    wh_tokenizer_destroy(f->tokenizer);
    return 0;
}

static void assert_push(wh_decoder *decoder, int32_t id, const char *expected) {
    const char *text;
    size_t length;
    assert_int_equal(wh_decoder_push(decoder, id, &text, &length), WH_OK);
    assert_int_equal(length, strlen(expected));
    assert_memory_equal(text, expected, length);
}

static void assert_finish(wh_decoder *decoder, const char *expected) {
    const char *text;
    size_t length;
    wh_decoder_finish(decoder, &text, &length);
    assert_int_equal(length, strlen(expected));
    assert_memory_equal(text, expected, length);
}

static void start_of_a_character_waits_for_its_end(void **state) {
    wh_decoder *decoder = ((fixture *)*state)->decoder;
    assert_push(decoder, ID_ABC, "abc");
    assert_push(decoder, ID_CUT, "");
    assert_push(decoder, 0xAA, "歪");
    assert_finish(decoder, "");
}

static void finishing_replaces_a_cut_character_and_forgets_it(void **state) {
    wh_decoder *decoder = ((fixture *)*state)->decoder;
    assert_push(decoder, ID_CUT, "");
    assert_finish(decoder, LOST);
    assert_push(decoder, 0xAA, LOST);
    assert_finish(decoder, "");
}

static void each_maximal_broken_part_is_one_replacement(void **state) {
    static const struct {
        uint8_t byte;
        const char *text;
    } steps[] = {
        {0xF1, ""},   {0x80, ""},        {0x80, ""},
        {0xE1, LOST}, {'b', LOST "b"}, /* cut twice */
        {0xC0, LOST}, {0xE0, ""},        {0x9F, LOST LOST},
        {0xF0, ""},   {0x8F, LOST LOST},               /* overlong */
        {0xED, ""},   {0xA0, LOST LOST},               /* a surrogate */
        {0xF4, ""},   {0x90, LOST LOST}, {0xF5, LOST}, /* past U+10FFFF */
    };
    wh_decoder *decoder = ((fixture *)*state)->decoder;
    for (size_t i = 0; i < WH_COUNT(steps); i++) assert_push(decoder, steps[i].byte, steps[i].text);
    assert_finish(decoder, "");
}

static void id_without_a_token_is_refused_and_changes_nothing(void **state) {
    static const int32_t ids[] = {-1, ID_UNUSED, ID_LAST + 1, INT32_MAX};
    fixture *f = *state;
    assert_push(f->decoder, ID_CUT, "");
    for (size_t i = 0; i < WH_COUNT(ids); i++) {
        const char *text;
        size_t length;
        assert_null(wh_tokenizer_bytes(f->tokenizer, ids[i], &length));
        assert_int_equal(wh_decoder_push(f->decoder, ids[i], &text, &length), WH_INVALID);
    }
    assert_push(f->decoder, 0xAA, "歪");
}

static void token_outside_the_alphabet_stands_for_itself(void **state) {
    assert_push(((fixture *)*state)->decoder, ID_LAST, "Ġ 漢");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(start_of_a_character_waits_for_its_end),
        cmocka_unit_test(finishing_replaces_a_cut_character_and_forgets_it),
        cmocka_unit_test(each_maximal_broken_part_is_one_replacement),
        cmocka_unit_test(id_without_a_token_is_refused_and_changes_nothing),
        cmocka_unit_test(token_outside_the_alphabet_stands_for_itself),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
