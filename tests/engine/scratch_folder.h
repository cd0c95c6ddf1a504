/* A test's own working folder, and checks on failures. */
#ifndef WH_TESTS_SCRATCH_FOLDER_H
#define WH_TESTS_SCRATCH_FOLDER_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "writehead/base.h"

/* Runs a test in a new, empty working folder, with the hub offline and its cache inside. */
#define SCRATCH_TEST(test) cmocka_unit_test_setup_teardown(test, scratch_enter, scratch_leave)

int scratch_enter(void **state);
int scratch_leave(void **state);

/* Both make the folders above path. */
void scratch_write(const char *path, const void *data, size_t bytes);
void scratch_write_text(const char *path, const char *text);

/* Sets LC_NUMERIC, or skips the test. The test sets it back. */
void scratch_use_foreign_decimal_point(void);

/* The call must give this status, and a message that holds these words. */
#define assert_refused(call, status, words)                                                        \
    do {                                                                                           \
        assert_int_equal(call, status);                                                            \
        assert_message_has(words);                                                                 \
    } while (0)

void assert_message_has(const char *words);

#define LFS_POINTER "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 548105171\n"

#endif
