/* Switches between a block's threads. */
#include "block.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "instructions.h"

enum { STACK_BYTES = 128 << 10 };

struct model_place model_place;

/* swapcontext makes a system call, which would be most of a test's time. */
typedef void *resume_point[5];

static resume_point scheduler, points[MODEL_MOST_THREADS];
static void (*kernel_in_hand)(const void *);
static const void *argument_in_hand;

/* The conditions of the next barrier, and of the last. */
static bool gathering, gathered;

/* What the warp in hand is waiting to do. */
static model_instruction *awaited;
static void *operands_in_hand[MODEL_WARP];

void model_fault(const char *rule) {
    fprintf(stderr, "thread %d of block %d: %s\n", model_place.thread, model_place.block, rule);
    abort();
}

/* AddressSanitizer would take the jump for an unwinding of the stack, and gcc would conclude that
 * nothing changes across it. */
#if __has_attribute(noipa)
#define SWITCHING __attribute__((noipa, no_sanitize("address")))
#else
#define SWITCHING __attribute__((noinline, no_sanitize("address")))
#endif

SWITCHING static void jump(void **to) { __builtin_longjmp(to, 1); }

SWITCHING static void pass(void **from, void **to) {
    if (!__builtin_setjmp(from)) jump(to);
}

/* These two go back to the scheduler. */
static void at_barrier(void *const operands[MODEL_WARP]) { (void)operands; }
static void at_end(void *const operands[MODEL_WARP]) { (void)operands; }

void model_converge(model_instruction *instruction, void *operands) {
    int self = model_place.thread, lane = self % MODEL_WARP;
    if (lane && instruction != awaited) model_fault("a warp's lanes are at different instructions");
    awaited = instruction;
    operands_in_hand[lane] = operands;
    if (lane + 1 < MODEL_WARP) {
        pass(points[self], points[++model_place.thread]);
        return;
    }
    instruction(operands_in_hand);
    bool stops = instruction == at_barrier || instruction == at_end;
    pass(points[self], stops ? scheduler : points[model_place.thread = self - lane]);
}

bool model_barrier(bool condition) {
    gathering |= condition;
    model_converge(at_barrier, NULL);
    return gathered;
}

static void run_thread(void) {
    pass(points[model_place.thread], scheduler);
    for (;;) {
        kernel_in_hand(argument_in_hand);
        model_end_copies();
        model_converge(at_end, NULL);
    }
}

SWITCHING static void start_thread(ucontext_t *context) {
    if (!__builtin_setjmp(scheduler)) setcontext(context);
}

static void start_threads(void) {
    static _Alignas(16) char stacks[MODEL_MOST_THREADS][STACK_BYTES];
    for (model_place.thread = 0; model_place.thread < MODEL_MOST_THREADS; model_place.thread++) {
        ucontext_t context;
        getcontext(&context);
        /* Stacks that end at one offset within a page would share a few sets of the CPU's cache. */
        size_t bytes = STACK_BYTES - model_place.thread % 128 * 320;
        context.uc_stack = (stack_t){.ss_sp = stacks[model_place.thread], .ss_size = bytes};
        context.uc_link = NULL;
        makecontext(&context, run_thread, 0);
        start_thread(&context);
    }
}

static void run_block(int warps) {
    static unsigned order = 1;
    for (int ended = 0; !ended;) {
        order = order * 1103515245 + 12345;
        for (int i = 0; i < warps; i++) {
            int warp = (int)(((order >> 30 & 1 ? i : warps - i) + (order >> 16)) % warps);
            pass(scheduler, points[model_place.thread = warp * MODEL_WARP]);
            ended += awaited == at_end;
        }
        gathered = gathering, gathering = false;
        if (ended % warps) model_fault("some warps ended while others wait at a barrier");
    }
}

void model_run_grid(void (*kernel)(const void *), const void *argument, int blocks, int threads,
                    size_t shared_bytes) {
    if (threads % MODEL_WARP || threads > MODEL_MOST_THREADS) model_fault("a block is too large");
    if (!kernel_in_hand) start_threads();
    kernel_in_hand = kernel;
    argument_in_hand = argument;
    char *shared = malloc(shared_bytes ? shared_bytes : 1);
    for (int block = blocks - 1; block >= 0; block--) {
        model_place = (struct model_place){0, block, blocks, memset(shared, 0xff, shared_bytes),
                                           shared_bytes};
        run_block(threads / MODEL_WARP);
    }
    free(shared);
}
