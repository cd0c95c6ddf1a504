/* JSON files as Python, editors and broken downloads leave them. */
#include "scratch_folder.h"

#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/sizes.h"
#include "checkpoint/json_file.h"

static void assert_reads_as(const char *text, const char *plain) {
    scratch_write_text("a.json", text);
    json_t *read = NULL, *expected = json_loads(plain, 0, NULL);
    assert_int_equal(wh_json_read_file("a.json", &read), WH_OK);
    assert_true(json_equal(read, expected));
    json_decref(read);
    json_decref(expected);
}

static void assert_file_refused(wh_status status, const char *words) {
    json_t *read = NULL;
    assert_refused(wh_json_read_file("a.json", &read), status, words);
    assert_message_has("a.json");
    assert_null(read);
}

static void a_byte_order_mark_and_crlf_change_nothing(void **state) {
    (void)state;
    assert_reads_as("\xEF\xBB\xBF{\r\n\t\"a\": 1\r\n}\r\n", "{\"a\":1}");
}

static void the_last_of_two_equal_keys_counts(void **state) {
    (void)state;
    assert_reads_as("{\"a\":1,\"a\":2}", "{\"a\":2}");
}

static void infinity_and_nan_become_strings(void **state) {
    (void)state;
    assert_reads_as("{\"a\":[0.0,Infinity,-Infinity],\"\\\" NaN \\\\\":NaN}",
                    "{\"a\":[0.0,\"Infinity\",\"-Infinity\"],\"\\\" NaN \\\\\":\"NaN\"}");
}

static void only_integers_past_64_bits_become_reals(void **state) {
    (void)state;
    assert_reads_as("{\"a\":[1000000000000000019884624838656,9223372036854775808,"
                    "9223372036854775807,-9223372036854775808,-9223372036854775809]}",
                    "{\"a\":[1e30,9223372036854775808.0,"
                    "9223372036854775807,-9223372036854775808,-9223372036854775808.0]}");
}

static void broken_text_gets_its_cause(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"", "is empty"},
        {LFS_POINTER, "git lfs pull"},
        {"[1]", "JSON object"},
        {"7", "JSON object"},
        {"{\"a\":\n[1,", "cut short at line 2"},
        {"{\"a\":\"b", "cut short"},
        {"{\"a\":NaN,\"b\\", "line 1"},
        {"{\"a\":NaN,\n\n\"b\":1,}", "line 3"},
        {"{\"a\":Infinit}", "not valid JSON"},
        {"{} {}", "not valid JSON"},
        {"<!DOCTYPE html>", "not valid JSON"},
        {"{\"a\":\"\xE9\"}", "0xe9"},
    };
    for (size_t i = 0; i < WH_COUNT(cases); i++) {
        scratch_write_text("a.json", cases[i][0]);
        assert_file_refused(WH_CORRUPT, cases[i][1]);
    }
}

static void utf16_is_named_with_or_without_a_mark(void **state) {
    (void)state;
    static const char texts[][7] = {"\xFF\xFE{\0}\0", "\xFE\xFF\0{\0}", "{\0}\0 \0", "\0{\0}\0 "};
    for (size_t i = 0; i < WH_COUNT(texts); i++) {
        scratch_write("a.json", texts[i], 6);
        assert_file_refused(WH_CORRUPT, "UTF-16");
    }
}

static void deep_nesting_is_refused(void **state) {
    (void)state;
    static char text[1 << 20];
    memset(text, '[', sizeof text);
    scratch_write("a.json", text, sizeof text);
    assert_file_refused(WH_CORRUPT, "depth");
}

static void a_file_past_the_limit_is_refused(void **state) {
    (void)state;
    scratch_write_text("a.json", "{}");
    assert_int_equal(truncate("a.json", ((off_t)WH_MAX_JSON_MIB << 20) + 1), 0);
    assert_file_refused(WH_UNSUPPORTED, "128 MiB");
}

static void a_missing_file_and_a_pipe_are_told_apart(void **state) {
    (void)state;
    assert_file_refused(WH_NOT_FOUND, "does not exist");
    assert_int_equal(mkfifo("a.json", 0600), 0);
    assert_file_refused(WH_IO, "not a regular file");
}

static void reals_do_not_depend_on_the_locale(void **state) {
    (void)state;
    scratch_write_text("a.json", "{\"a\":123.45}");
    scratch_use_foreign_decimal_point();
    json_t *read = NULL;
    wh_status status = wh_json_read_file("a.json", &read);
    assert_string_equal(localeconv()->decimal_point, "\xD9\xAB");
    setlocale(LC_NUMERIC, "C");
    assert_int_equal(status, WH_OK);
    assert_true(json_real_value(json_object_get(read, "a")) == 123.45);
    json_decref(read);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(a_byte_order_mark_and_crlf_change_nothing),
        SCRATCH_TEST(the_last_of_two_equal_keys_counts),
        SCRATCH_TEST(infinity_and_nan_become_strings),
        SCRATCH_TEST(only_integers_past_64_bits_become_reals),
        SCRATCH_TEST(broken_text_gets_its_cause),
        SCRATCH_TEST(utf16_is_named_with_or_without_a_mark),
        SCRATCH_TEST(deep_nesting_is_refused),
        SCRATCH_TEST(a_file_past_the_limit_is_refused),
        SCRATCH_TEST(a_missing_file_and_a_pipe_are_told_apart),
        SCRATCH_TEST(reals_do_not_depend_on_the_locale),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
