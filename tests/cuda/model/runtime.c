/* Does a stream's work at once, or records it as a graph. */
#include <stdlib.h>
#include <string.h>

#include "block.h"
#include "cuda/gpu.h"

struct model_gpu model_gpu = {.major = 9, .multiprocessors = 2, .shared_bytes = 228 << 10};

/* A launch, or with no kernel the freeing of `argument`. */
typedef struct work {
    void (*kernel)(const void *);
    void *argument;
    int blocks, threads;
    size_t shared_bytes;
} work;

static bool capturing;
static work graph[256];
static size_t graph_size;

/* The runtime gives a thread that has no context one on GPU 0. */
static void need_context(void) {
    if (model_gpu.current < 0) cudaSetDevice(0);
}

static void check_stream(cudaStream_t stream) {
    need_context();
    if (stream != model_gpu.stream) model_fault("work is on another stream than the caller's");
}

static void run(const work *w) {
    if (w->kernel) model_run_grid(w->kernel, w->argument, w->blocks, w->threads, w->shared_bytes);
}

static cudaError_t queue(work w) {
    if (capturing && graph_size == WH_COUNT(graph)) model_fault("the graph is too large");
    if (capturing) graph[graph_size++] = w;
    else run(&w), free(w.argument);
    return cudaSuccess;
}

void model_begin_capture(void) { capturing = true; }
void model_end_capture(void) { capturing = false; }

void model_replay(void) {
    for (size_t i = 0; i < graph_size; i++) run(&graph[i]);
}

void model_destroy_graph(void) {
    while (graph_size) free(graph[--graph_size].argument);
}

cudaError_t cudaGetLastError(void) { return cudaSuccess; }

const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorMemoryAllocation ? "out of memory" : "the model's error";
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = 2;
    return model_gpu.lacks_driver ? cudaErrorInsufficientDriver : cudaSuccess;
}

cudaError_t cudaGetDevice(int *ordinal) {
    *ordinal = model_gpu.current < 0 ? 0 : model_gpu.current;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int ordinal) {
    model_gpu.current = ordinal;
    model_gpu.has_context[ordinal] = true;
    return cudaSuccess;
}

static int get_context(void **context) {
    *context = model_gpu.current < 0 ? NULL : &model_gpu.has_context[model_gpu.current];
    return 0;
}

static int set_context(void *context) {
    model_gpu.current = context ? (int)((bool *)context - model_gpu.has_context) : -1;
    return 0;
}

void *model_driver_symbol(const char *name) {
    if (strcmp(name, "cuCtxGetCurrent") == 0) return (void *)get_context;
    return strcmp(name, "cuCtxSetCurrent") == 0 ? (void *)set_context : NULL;
}

static int block_shared_bytes(void) { return model_gpu.shared_bytes - 1024; }

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr name, int ordinal) {
    (void)ordinal;
    *value = (int[]){model_gpu.major, model_gpu.multiprocessors, block_shared_bytes()}[name];
    return cudaSuccess;
}

static int most_threads(const void *kernel) {
    for (const wh_attend_kernel *k = wh_attend_kernels; k->rows; k++)
        if ((kernel == k->f16 || kernel == k->bf16) && k->for_hopper != (model_gpu.major == 9))
            return 1;
    return MODEL_MOST_THREADS;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *found, const void *kernel) {
    found->maxThreadsPerBlock = most_threads(kernel);
    return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *kernel, int name, int value) {
    (void)name;
    return kernel && value <= block_shared_bytes() ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *pointer) {
    need_context();
    found->type =
        pointer == model_gpu.cpu_memory ? cudaMemoryTypeUnregistered : cudaMemoryTypeDevice;
    found->device = model_gpu.home;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    check_stream(stream);
    *status = capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

/* It starts as NaN. */
static cudaError_t allocate(void **data, size_t bytes) {
    enum { GPU_BYTES = 1 << 30 };
    need_context();
    if (bytes > GPU_BYTES || posix_memalign(data, 256, bytes)) return cudaErrorMemoryAllocation;
    memset(*data, 0xff, bytes);
    model_gpu.allocations++;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **data, size_t bytes) {
    return capturing ? cudaErrorStreamCaptureUnsupported : allocate(data, bytes);
}

cudaError_t cudaFree(void *data) {
    need_context();
    model_gpu.allocations -= data != NULL;
    free(data);
    return cudaSuccess;
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t *pool, const struct cudaMemPoolProps *properties) {
    return properties->location.id == model_gpu.current ? allocate(pool, 1) : cudaErrorInvalidValue;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, int name, void *value) {
    return pool && name == cudaMemPoolAttrReleaseThreshold && value ? cudaSuccess
                                                                    : cudaErrorInvalidValue;
}

cudaError_t cudaMemPoolDestroy(cudaMemPool_t pool) { return cudaFree(pool); }

cudaError_t cudaMallocFromPoolAsync(void **data, size_t bytes, cudaMemPool_t pool,
                                    cudaStream_t stream) {
    check_stream(stream);
    return pool ? allocate(data, bytes) : cudaErrorInvalidValue;
}

cudaError_t cudaFreeAsync(void *data, cudaStream_t stream) {
    check_stream(stream);
    model_gpu.allocations--;
    return queue((work){.argument = data});
}

typedef struct rectangle {
    char *to;
    const char *from;
    size_t to_stride, from_stride, width;
} rectangle;

static void copy_row(const void *argument) {
    const rectangle *r = argument;
    if (model_place.thread == 0)
        memcpy(r->to + model_place.block * r->to_stride,
               r->from + model_place.block * r->from_stride, r->width);
}

static void *copy_of(const void *data, size_t bytes) {
    void *copy = malloc(bytes);
    if (!copy) model_fault("out of memory");
    return memcpy(copy, data, bytes);
}

cudaError_t cudaMemcpy2DAsync(void *to, size_t to_stride, const void *from, size_t from_stride,
                              size_t width, size_t height, int kind, cudaStream_t stream) {
    check_stream(stream);
    if (kind != cudaMemcpyDeviceToDevice || width > to_stride) return cudaErrorInvalidValue;
    rectangle r = {to, from, to_stride, from_stride, width};
    return queue((work){copy_row, copy_of(&r, sizeof r), (int)height, MODEL_WARP});
}

/* The real runtime knows this from the compiled kernel. */
static size_t argument_bytes(const void *kernel) {
    if (kernel == wh_upload_kernel) return sizeof(wh_upload_head) + WH_UPLOAD_BYTES;
    return kernel == wh_write_kernel ? sizeof(wh_write_params) : sizeof(wh_attend_params);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel,
                                void **arguments) {
    int blocks = (int)config->gridDim.x, threads = (int)config->blockDim.x;
    check_stream(config->stream);
    if (model_gpu.current != model_gpu.home)
        model_fault("a kernel is launched on another GPU than its memory's");
    if (config->numAttrs && model_gpu.major != 9)
        model_fault("a kernel that cannot wait starts early");
    if (blocks <= 0 || threads > most_threads(kernel) ||
        config->dynamicSmemBytes > (size_t)block_shared_bytes())
        return cudaErrorInvalidValue;
    if (++model_gpu.launches == model_gpu.failing_launch) return cudaErrorLaunchFailure;
    return queue((work){(void (*)(const void *))kernel,
                        copy_of(arguments[0], argument_bytes(kernel)), blocks, threads,
                        config->dynamicSmemBytes});
}
