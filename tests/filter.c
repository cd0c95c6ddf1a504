/* Linked into every test program: TEST_FILTER='every_*' runs only the tests that match, and
 * TEST_EXCLUDE leaves those out. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

__attribute__((constructor)) static void read_filter(void) {
    cmocka_set_test_filter(getenv("TEST_FILTER"));
    cmocka_set_skip_filter(getenv("TEST_EXCLUDE"));
}
