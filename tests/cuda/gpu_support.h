/* What the tests of the GPU path share. */
#ifndef TESTS_GPU_SUPPORT_H
#define TESTS_GPU_SUPPORT_H

#include "cuda/gpu.h"
#include "cuda_runtime_api.h"
#include "support.h"
#include "writehead/cuda.h"

/* A multiprocessor's shared memory, by which the model knows its kind. */
enum { H100 = 228 << 10, A100 = 164 << 10, RTX_4090 = 100 << 10 };

extern wh_device *gpu;

/* Replaces `gpu`. Its work must be on a stream of its own. */
void use_gpu(int multiprocessors, int shared_bytes);

/* cmocka set-ups, and a teardown that checks that all of the GPU's memory is free. */
int open_gpu(void **state);
int open_older_gpu(void **state);
int close_gpu(void **state);

/* ON_EACH_GPU has Hopper's kernels in bf16, and the others in f16. */
#define ON_GPU(test)                                                                               \
    { #test, test, open_gpu, close_gpu, (void *)&float_types[2] }
#define ON_GPU_IN_BOTH_TYPES(test)                                                                 \
    {#test " in f16", test, open_gpu, close_gpu, (void *)&float_types[1]}, ON_GPU(test)

#define ON_EACH_GPU(test)                                                                          \
    {#test " before Hopper", test, open_older_gpu, close_gpu, (void *)&float_types[1]}, ON_GPU(test)

problem gpu_problem(wh_attention_desc desc, wh_type type);

/* How `gpu` would divide a call on 16-bit tensors. */
wh_gpu_work work_of(const wh_attention_desc *desc);

/* A cache on the GPU with the problem's shape, and room for twice its keys. */
wh_cache *gpu_cache(const problem *p, wh_type type);

/* Appends the problem's keys first to first + count - 1, counted through its whole batch. */
void append_keys(const problem *p, wh_sequence *sequence, int64_t first, int count);

#endif
