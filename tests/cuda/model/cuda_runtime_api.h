/* The part of CUDA's runtime that libwritehead-cuda calls, for a model of one GPU. Any memory
 * counts as the GPU's, unless a test says otherwise. */
#ifndef TESTS_MODEL_CUDA_RUNTIME_API_H
#define TESTS_MODEL_CUDA_RUNTIME_API_H

#include <dlfcn.h>

#include "writehead/base.h"

enum { CUDART_VERSION = 13000 };

typedef enum cudaError {
    cudaSuccess,
    cudaErrorInvalidValue,
    cudaErrorMemoryAllocation,
    cudaErrorInsufficientDriver,
    cudaErrorStreamCaptureUnsupported,
    cudaErrorLaunchFailure,
} cudaError_t;

enum cudaDeviceAttr {
    cudaDevAttrComputeCapabilityMajor,
    cudaDevAttrMultiProcessorCount,
    cudaDevAttrMaxSharedMemoryPerBlockOptin,
};
enum cudaMemoryType { cudaMemoryTypeUnregistered, cudaMemoryTypeDevice };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum {
    cudaFuncAttributeMaxDynamicSharedMemorySize,
    cudaMemAllocationTypePinned,
    cudaMemLocationTypeDevice,
    cudaMemPoolAttrReleaseThreshold,
    cudaMemcpyDeviceToDevice,
    cudaLaunchAttributeProgrammaticStreamSerialization,
};

typedef void *cudaStream_t, *cudaMemPool_t;

typedef struct dim3 {
    unsigned x, y, z;
} dim3;

typedef struct cudaLaunchAttribute {
    int id;
    struct {
        int programmaticStreamSerializationAllowed;
    } val;
} cudaLaunchAttribute;

typedef struct cudaLaunchConfig {
    dim3 gridDim, blockDim;
    size_t dynamicSmemBytes;
    cudaStream_t stream;
    cudaLaunchAttribute *attrs;
    unsigned numAttrs;
} cudaLaunchConfig_t;

struct cudaFuncAttributes {
    int maxThreadsPerBlock;
};

struct cudaPointerAttributes {
    enum cudaMemoryType type;
    int device;
};

struct cudaMemPoolProps {
    int allocType;
    struct {
        int type, id;
    } location;
};

cudaError_t cudaGetLastError(void);
const char *cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetDeviceCount(int *count);
cudaError_t cudaGetDevice(int *ordinal);
cudaError_t cudaSetDevice(int ordinal);
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr name, int ordinal);
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *found, const void *kernel);
cudaError_t cudaFuncSetAttribute(const void *kernel, int name, int value);
cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *pointer);
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status);
cudaError_t cudaMalloc(void **data, size_t bytes);
cudaError_t cudaFree(void *data);
cudaError_t cudaMemPoolCreate(cudaMemPool_t *pool, const struct cudaMemPoolProps *properties);
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, int name, void *value);
cudaError_t cudaMemPoolDestroy(cudaMemPool_t pool);
cudaError_t cudaMallocFromPoolAsync(void **data, size_t bytes, cudaMemPool_t pool,
                                    cudaStream_t stream);
cudaError_t cudaFreeAsync(void *data, cudaStream_t stream);
cudaError_t cudaMemcpy2DAsync(void *to, size_t to_stride, const void *from, size_t from_stride,
                              size_t width, size_t height, int kind, cudaStream_t stream);
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel,
                                void **arguments);

/* The driver, as the library finds it. */
void *model_driver_symbol(const char *name);
#define dlopen(name, flags) dlopen(NULL, flags)
#define dlsym(library, name) model_driver_symbol(name)

/* What tests set and read. */
extern struct model_gpu {
    bool lacks_driver;
    int major, multiprocessors, shared_bytes; /* the last is a multiprocessor's */
    const void *cpu_memory;                   /* a pointer that is not the GPU's */
    cudaStream_t stream;                      /* work on any other is a fault */
    int current; /* the thread's context: that of GPU 0 or 1, or -1 for none */
    bool has_context[2];
    int home;                     /* the GPU that has the memory and runs the kernels */
    int launches, failing_launch; /* counted from 1 */
    int allocations;              /* that have not been freed */
} model_gpu;

/* Between these two, work is recorded and not done. */
void model_begin_capture(void);
void model_end_capture(void);
void model_replay(void);
void model_destroy_graph(void);

#endif
