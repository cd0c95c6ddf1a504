/* What every call on a GPU needs: its context, checks of pointers, and launching kernels. */
#include "cuda/gpu.h"

#include <stdio.h>
#include <string.h>

wh_status wh_cuda_status(cudaError_t error, const char *what) {
    if (error == cudaSuccess) return WH_OK;
    cudaGetLastError(); /* or the runtime would report it again */
    return WH_FAIL(error == cudaErrorMemoryAllocation ? WH_NO_MEMORY : WH_DEVICE,
                   "CUDA failed to %s: %s", what, cudaGetErrorString(error));
}

/* In a thread that has no context yet, cudaGetDevice says 0, and cudaSetDevice(0) would create a
 * context of several hundred MB there. So the context itself is saved and restored. */
wh_status wh_gpu_enter(const wh_gpu *gpu, void **previous) {
    int ordinal;
    WH_TRY(wh_cuda_status(cudaGetDevice(&ordinal), "find the current GPU"));
    if (gpu->get_context(previous) != 0)
        return WH_FAIL(WH_DEVICE, "CUDA failed to find the current context");
    if (*previous && ordinal == gpu->ordinal) return WH_OK;
    return wh_cuda_status(cudaSetDevice(gpu->ordinal), "choose the GPU");
}

void wh_gpu_leave(const wh_gpu *gpu, void *previous) {
    void *current = NULL;
    gpu->get_context(&current);
    if (current != previous) gpu->set_context(previous);
}

static wh_status check_reachable(const wh_gpu *gpu, const char *name, const void *data) {
    struct cudaPointerAttributes found;
    WH_TRY(wh_cuda_status(cudaPointerGetAttributes(&found, data), "look up a pointer"));
    if (found.type == cudaMemoryTypeDevice && found.device != gpu->ordinal)
        return WH_FAIL(WH_INVALID, "%s is on GPU %d, not on GPU %d", name, found.device,
                       gpu->ordinal);
    if (found.type != cudaMemoryTypeUnregistered) return WH_OK;
    /* What a graph allocates for itself does not exist while it is captured. */
    enum cudaStreamCaptureStatus capture;
    WH_TRY(wh_cuda_status(cudaStreamIsCapturing(gpu->stream, &capture), "look at the stream"));
    if (capture == cudaStreamCaptureStatusActive) return WH_OK;
    return WH_FAIL(WH_INVALID, "%s is in the CPU's memory, but the call is on a GPU", name);
}

wh_status wh_gpu_check_memory(const wh_gpu *gpu, const char *name, const void *data,
                              int alignment) {
    if ((uintptr_t)data % alignment)
        return WH_FAIL(WH_INVALID, "on a GPU, %s must be aligned to %d bytes", name, alignment);
    void *previous;
    WH_TRY(wh_gpu_enter(gpu, &previous));
    wh_status status = check_reachable(gpu, name, data);
    wh_gpu_leave(gpu, previous);
    return status;
}

wh_status wh_gpu_make_lists(wh_gpu *gpu, size_t bytes, char **lists) {
    WH_TRY(wh_buffer_reserve(&gpu->lists, bytes, "a GPU's lists"));
    *lists = memset(gpu->lists.data, 0, bytes);
    return WH_OK;
}

/* Hopper's kernels may start while the one before still runs, and wait for it themselves. */
wh_status wh_launch_kernel(const wh_launch *launch, const char *name, const void *kernel,
                           wh_grid grid, void *argument) {
    enum { MOST_BLOCKS = 1 << 20 };
    if (grid.blocks == 0) return WH_OK;
    cudaLaunchAttribute early = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                 .val.programmaticStreamSerializationAllowed = 1};
    cudaLaunchConfig_t config = {.gridDim = {(unsigned)wh_min(grid.blocks, MOST_BLOCKS), 1, 1},
                                 .blockDim = {grid.threads, 1, 1},
                                 .dynamicSmemBytes = grid.shared_bytes,
                                 .stream = launch->gpu->stream,
                                 .attrs = &early,
                                 .numAttrs = launch->gpu->runs_hopper_code};
    cudaError_t error = cudaLaunchKernelExC(&config, kernel, &argument);
    if (error == cudaSuccess) return WH_OK;
    char what[64];
    snprintf(what, sizeof what, "launch the %s kernel", name);
    return wh_cuda_status(error, what);
}

static wh_status upload(const wh_launch *launch, char *to, size_t bytes) {
    struct {
        wh_upload_head head;
        char content[WH_UPLOAD_BYTES];
    } piece;
    for (size_t at = 0; at < bytes; at += WH_UPLOAD_BYTES) {
        size_t size = wh_min((int64_t)(bytes - at), WH_UPLOAD_BYTES);
        piece.head = (wh_upload_head){(int64_t *)(to + at), (int64_t)(size / sizeof(int64_t))};
        memcpy(piece.content, (const char *)launch->gpu->lists.data + at, size);
        wh_grid grid = {wh_ceil_div(piece.head.words, WH_WARP), WH_WARP};
        WH_TRY(wh_launch_kernel(launch, "upload", wh_upload_kernel, grid, &piece));
    }
    return WH_OK;
}

wh_status wh_launch_begin(const wh_gpu *gpu, wh_gpu_workspace workspace, wh_lists *lists,
                          wh_launch *launch) {
    bool held = workspace.list_bytes <= WH_HELD_BYTES && !workspace.writes_lists;
    size_t bytes = wh_size_add(workspace.scratch_bytes, held ? 0 : workspace.list_bytes);
    *launch = (wh_launch){gpu};
    WH_TRY(wh_gpu_enter(gpu, &launch->previous));
    wh_status status = WH_OK;
    if (bytes)
        status = wh_cuda_status(
            cudaMallocFromPoolAsync((void **)&launch->scratch, bytes, gpu->pool, gpu->stream),
            "allocate scratch memory");
    lists->uploaded = NULL;
    if (held) {
        memcpy(lists->held, gpu->lists.data, workspace.list_bytes);
    } else if (status == WH_OK) {
        lists->uploaded = launch->scratch + workspace.scratch_bytes;
        status = upload(launch, lists->uploaded, workspace.list_bytes);
    }
    return status == WH_OK ? WH_OK : wh_launch_end(launch, status);
}

wh_status wh_launch_end(const wh_launch *launch, wh_status status) {
    cudaError_t error = cudaSuccess;
    if (launch->scratch) error = cudaFreeAsync(launch->scratch, launch->gpu->stream);
    wh_gpu_leave(launch->gpu, launch->previous);
    return status != WH_OK ? status : wh_cuda_status(error, "free scratch memory");
}
