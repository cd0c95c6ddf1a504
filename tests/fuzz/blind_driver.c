/* Stands in for libFuzzer under any compiler: a seeded walk from the seeds, without coverage. */
#include <stdlib.h>

#include "fuzz.h"
#include "libfuzzer.h"

enum { MAX_BYTES = 8192, WALK = 4 };

static unsigned short random_state[3] = {1, 2, 3};

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size) {
    (void)max_size;
    if (!size) return 0;
    size_t place = nrand48(random_state) % size;
    data[place] ^= 1 << nrand48(random_state) % 8;
    return nrand48(random_state) % 4 ? size : place;
}

int main(int argc, char **argv) {
    LLVMFuzzerInitialize(&argc, &argv);
    uint8_t input[MAX_BYTES];
    size_t size = 0;
    for (int run = 0; run < target.blind_runs; run++) {
        size = LLVMFuzzerCustomMutator(input, run % WALK ? size : 0, sizeof input,
                                       nrand48(random_state));
        uint8_t *exact = malloc(size ? size : 1); /* so that a read past the end is seen */
        CHECK(exact);
        LLVMFuzzerTestOneInput(memcpy(exact, input, size), size);
        free(exact);
    }
    return 0;
}
