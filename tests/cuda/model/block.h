/* A GPU's threads as coroutines.
 *
 * One warp runs until the next barrier before another starts, and their order keeps changing, so a
 * missing barrier shows. Shared memory starts as NaN, and has exactly the launch's size. */
#ifndef TESTS_MODEL_BLOCK_H
#define TESTS_MODEL_BLOCK_H

#include <stdbool.h>
#include <stddef.h>

enum { MODEL_WARP = 32, MODEL_MOST_THREADS = 384 };

/* Of the thread that is running. */
extern struct model_place {
    int thread, block, blocks;
    char *shared;
    size_t shared_bytes;
} model_place;

void model_run_grid(void (*kernel)(const void *), const void *argument, int blocks, int threads,
                    size_t shared_bytes);

/* Waits for the warp's other lanes, which must all come with the same instruction. That is then
 * called once, with each lane's operands. */
typedef void model_instruction(void *const operands[MODEL_WARP]);
void model_converge(model_instruction *instruction, void *operands);

/* Gives whether any thread's condition holds. */
bool model_barrier(bool condition);

/* For what would be undefined on a GPU. */
__attribute__((noreturn)) void model_fault(const char *rule);

#endif
