/* What the tests of the GPU path share. */
#ifndef TESTS_GPU_SUPPORT_H
#define TESTS_GPU_SUPPORT_H

#include "cuda_runtime_api.h"
#include "support.h"
#include "writehead/cuda.h"

/* A multiprocessor's shared memory, which decides the number of stages. */
enum { H100 = 228 << 10, A100 = 164 << 10, RTX_4090 = 100 << 10 };

extern wh_device *gpu;

/* Replaces `gpu`. Its work must be on a stream of its own. */
void use_gpu(int multiprocessors, int shared_bytes);

/* A cmocka set-up, and a teardown that checks that all of the GPU's memory is free. */
int open_gpu(void **state);
int close_gpu(void **state);

#define ON_GPU(test)                                                                               \
    { #test, test, open_gpu, close_gpu, (void *)&float_types[2] }
#define ON_GPU_IN_BOTH_TYPES(test)                                                                 \
    {#test " in f16", test, open_gpu, close_gpu, (void *)&float_types[1]}, ON_GPU(test)

problem gpu_problem(wh_attention_desc desc, wh_type type);

/* A cache on the GPU with the problem's shape, and room for twice its keys. */
wh_cache *gpu_cache(const problem *p, wh_type type);

/* Appends the problem's keys first to first + count - 1, counted through its whole batch. */
void append_keys(const problem *p, wh_sequence *sequence, int64_t first, int count);

#endif
