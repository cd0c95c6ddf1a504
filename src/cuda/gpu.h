/* A GPU, and one call's use of it. */
#ifndef WH_CUDA_GPU_H
#define WH_CUDA_GPU_H

#include <cuda_runtime_api.h>

#include "cuda/params.h"

typedef struct wh_gpu {
    wh_device device;
    int ordinal, multiprocessors, shared_bytes; /* the last is a block's limit */
    bool runs_hopper_code;
    cudaStream_t stream;
    cudaMemPool_t pool; /* of scratch memory, which is taken and given back in stream order */
    wh_buffer lists;
    int (*get_context)(void **context); /* the driver's cuCtxGetCurrent */
    int (*set_context)(void *context);  /* and cuCtxSetCurrent */
} wh_gpu;

static inline wh_gpu *wh_gpu_of(wh_device *device) { return (wh_gpu *)device; }

wh_status wh_cuda_status(cudaError_t error, const char *what);

/* Makes the GPU the thread's current one, and later restores the caller's context. Every runtime
 * call that needs a context goes between these, or it would create one on GPU 0. */
wh_status wh_gpu_enter(const wh_gpu *gpu, void **previous);
void wh_gpu_leave(const wh_gpu *gpu, void *previous);

/* Checks that the GPU can address this memory, and that it is aligned. */
wh_status wh_gpu_check_memory(const wh_gpu *gpu, const char *name, const void *data, int alignment);

wh_status wh_gpu_check_pages(const wh_gpu *gpu, const wh_paged *paged);

/* Zeroed memory for a call's lists, which lasts until the next call. */
wh_status wh_gpu_make_lists(wh_gpu *gpu, size_t bytes, char **lists);

/* The kernels of one call, from wh_launch_begin to wh_launch_end. */
typedef struct wh_launch {
    const wh_gpu *gpu;
    char *scratch;
    void *previous; /* the caller's context */
} wh_launch;

/* The GPU memory that a launch needs. */
typedef struct wh_gpu_workspace {
    size_t list_bytes, scratch_bytes;
    bool writes_lists;
} wh_gpu_workspace;

/* begin enters the GPU's context, allocates the workspace and sends the lists that were made last.
 * If it succeeds, call end, which returns `status` unless that is WH_OK and freeing fails. */
wh_status wh_launch_begin(const wh_gpu *gpu, wh_gpu_workspace workspace, wh_lists *lists,
                          wh_launch *launch);
wh_status wh_launch_end(const wh_launch *launch, wh_status status);

/* Each kernel loops over its work, so its blocks may be cut to what can be launched. */
typedef struct wh_grid {
    int64_t blocks;
    int threads, shared_bytes;
} wh_grid;

wh_status wh_launch_kernel(const wh_launch *launch, const char *name, const void *kernel,
                           wh_grid grid, void *argument);

/* choose.c: the attend kernel for a call. Refuses, by name, what the kernels lack. */
wh_status wh_choose_kernel(const wh_gpu *gpu, const wh_attend_call *call,
                           const wh_attend_kernel **kernel);

typedef struct wh_gpu_work {
    wh_division division;
    int64_t states;
    bool carries; /* some task folds several segments */
} wh_gpu_work;

/* tasks.c: fills in groups[plan->group_count]. A worker is a block, and takes a task at a time. */
wh_gpu_work wh_make_tasks(const wh_plan *plan, const wh_attend_kernel *kernel, int workers,
                          wh_group_work *groups);

/* The entries of wh_device. */
wh_status wh_gpu_describe(const wh_device *device, const wh_attention_desc *desc, int *segment);
wh_status wh_gpu_check_shape(const wh_kv_shape *shape);
wh_status wh_gpu_run(wh_device *device, const wh_attend_call *call);
wh_status wh_gpu_copy_page(wh_device *device, const wh_paged *paged, int32_t to, int32_t from);
wh_status wh_gpu_check_write(wh_device *device, const wh_write *write, const wh_paged *paged);
wh_status wh_gpu_write(wh_device *device, const wh_write *write, const wh_paged *paged,
                       const int32_t *positions);

#endif
