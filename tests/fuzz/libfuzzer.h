/* libFuzzer's interface, which has no header in C. */
#ifndef WH_TESTS_LIBFUZZER_H
#define WH_TESTS_LIBFUZZER_H

#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)

/* The harness defines these, */
int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed);

/* and the driver this. */
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);

#pragma GCC visibility pop

#endif
