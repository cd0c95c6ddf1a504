/* A deliberate data race between OpenMP workers. If ThreadSanitizer does not report this one, its
 * silence on the library means nothing. */
#include "base/parallel.h"

static void add(void *total, int64_t index, int worker) {
    (void)worker;
    *(int64_t *)total += index;
}

int main(void) {
    int64_t total = 0;
    wh_parallel_for(2, 2, add, &total);
    return 0;
}
