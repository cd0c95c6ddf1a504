/* Linked into every test program: TEST_FILTER='every_*' runs only the tests that match. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

__attribute__((constructor)) static void read_filter(void) {
    cmocka_set_test_filter(getenv("TEST_FILTER"));
}
