/* Opens a GPU as a wh_device. */
#include <dlfcn.h>
#include <stdlib.h>

#include "cuda/gpu.h"
#include "writehead/cuda.h"

static wh_status allocate(wh_device *device, size_t bytes, char **data) {
    void *previous;
    WH_TRY(wh_gpu_enter(wh_gpu_of(device), &previous));
    wh_status status = wh_cuda_status(cudaMalloc((void **)data, bytes), "allocate");
    wh_gpu_leave(wh_gpu_of(device), previous);
    if (status != WH_OK)
        wh_set_error("%zu bytes for the cache's pages: %s", bytes, wh_last_error());
    return status;
}

static void release(wh_device *device, char *data) {
    void *previous;
    if (!data || wh_gpu_enter(wh_gpu_of(device), &previous) != WH_OK) return;
    cudaFree(data); /* which waits for the work that uses it */
    wh_gpu_leave(wh_gpu_of(device), previous);
}

static wh_status find(int ordinal) {
    int count = 0;
    cudaError_t error = cudaGetDeviceCount(&count);
    if (error == cudaErrorInsufficientDriver)
        return WH_FAIL(WH_DEVICE,
                       "there is no NVIDIA driver, or it is older than CUDA %d.%d, which writehead "
                       "was built with",
                       CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
    WH_TRY(wh_cuda_status(error, "find a GPU"));
    if (ordinal >= 0 && ordinal < count) return WH_OK;
    return WH_FAIL(WH_DEVICE, "there is no GPU %d; this machine has %d", ordinal, count);
}

/* The runtime has loaded the driver by now. Linking to it instead would keep this library from
 * loading, and so from saying why, on a machine without one. */
static wh_status find_context_calls(wh_gpu *gpu) {
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NODELETE);
    if (!driver) return WH_FAIL(WH_DEVICE, "cannot load NVIDIA's driver: %s", dlerror());
    *(void **)&gpu->get_context = dlsym(driver, "cuCtxGetCurrent");
    *(void **)&gpu->set_context = dlsym(driver, "cuCtxSetCurrent");
    dlclose(driver);
    if (gpu->get_context && gpu->set_context) return WH_OK;
    return WH_FAIL(WH_DEVICE, "NVIDIA's driver lacks cuCtxGetCurrent or cuCtxSetCurrent");
}

static wh_status read_limits(wh_gpu *gpu) {
    enum { OLDEST = 8 };
    int major = 0;
    const struct {
        enum cudaDeviceAttr name;
        int *value;
    } limits[] = {
        {cudaDevAttrComputeCapabilityMajor, &major},
        {cudaDevAttrMultiProcessorCount, &gpu->multiprocessors},
        {cudaDevAttrMaxSharedMemoryPerBlockOptin, &gpu->shared_bytes},
    };
    for (size_t i = 0; i < WH_COUNT(limits); i++)
        WH_TRY(wh_cuda_status(cudaDeviceGetAttribute(limits[i].value, limits[i].name, gpu->ordinal),
                              "read the GPU's limits"));
    if (major >= OLDEST) return WH_OK;
    return WH_FAIL(WH_UNSUPPORTED, "GPU %d has compute capability %d; writehead needs %d or later",
                   gpu->ordinal, major, OLDEST);
}

static wh_status load_kernel(wh_gpu *gpu, const wh_attend_kernel *k, const void *kernel) {
    struct cudaFuncAttributes found;
    WH_TRY(wh_cuda_status(cudaFuncGetAttributes(&found, kernel), "load the kernels"));
    if (found.maxThreadsPerBlock < k->threads || k->shared_bytes > gpu->shared_bytes) return WH_OK;
    gpu->runs_hopper_code = k->for_hopper;
    return wh_cuda_status(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, k->shared_bytes),
        "set up the kernels");
}

/* The pool keeps what it is given back, so that a steady run of calls allocates nothing new. */
static wh_status set_up(wh_gpu *gpu) {
    WH_TRY(read_limits(gpu));
    for (const wh_attend_kernel *k = wh_attend_kernels; k->rows; k++) {
        WH_TRY(load_kernel(gpu, k, k->f16));
        WH_TRY(load_kernel(gpu, k, k->bf16));
    }
    struct cudaMemPoolProps pool = {
        .allocType = cudaMemAllocationTypePinned,
        .location = {.type = cudaMemLocationTypeDevice, .id = gpu->ordinal}};
    WH_TRY(wh_cuda_status(cudaMemPoolCreate(&gpu->pool, &pool), "create a memory pool"));
    uint64_t kept = UINT64_MAX;
    return wh_cuda_status(
        cudaMemPoolSetAttribute(gpu->pool, cudaMemPoolAttrReleaseThreshold, &kept),
        "set up a memory pool");
}

wh_status wh_cuda_create(int ordinal, wh_device **device) {
    WH_REQUIRE(device);
    WH_TRY(find(ordinal));
    wh_gpu *gpu = wh_calloc(1, sizeof *gpu, "a device");
    if (!gpu) return WH_NO_MEMORY;
    gpu->ordinal = ordinal;
    gpu->device = (wh_device){.describe = wh_gpu_describe,
                              .check_shape = wh_gpu_check_shape,
                              .run = wh_gpu_run,
                              .allocate = allocate,
                              .release = release,
                              .copy_page = wh_gpu_copy_page,
                              .check_write = wh_gpu_check_write,
                              .write = wh_gpu_write};
    void *previous;
    wh_status status = find_context_calls(gpu);
    if (status == WH_OK) status = wh_gpu_enter(gpu, &previous);
    if (status == WH_OK) {
        status = set_up(gpu);
        wh_gpu_leave(gpu, previous);
    }
    if (status == WH_OK) *device = &gpu->device;
    else wh_cuda_destroy(&gpu->device);
    return status;
}

void wh_cuda_destroy(wh_device *device) {
    wh_gpu *gpu = wh_gpu_of(device);
    if (!gpu) return;
    void *previous;
    if (gpu->pool && wh_gpu_enter(gpu, &previous) == WH_OK) {
        cudaMemPoolDestroy(gpu->pool);
        wh_gpu_leave(gpu, previous);
    }
    wh_buffer_free(&gpu->lists);
    free(gpu);
}

void wh_cuda_set_stream(wh_device *device, void *stream) { wh_gpu_of(device)->stream = stream; }
