/* Everything that the kernels ask of the GPU. Tests compile the same kernels for the CPU, against a
 * model of these. Lane l of a warp is in group l / 4, and has place l % 4 in it.
 *
 *   mma<TYPE>(c, a, b0, b1)   c[16 x 8] += a[16 x 16] b[16 x 8]: PTX's mma.m16n8k16, into f32
 *   load_matrices(r, row)     ldmatrix.x4: lanes 8 i to 8 i + 7 give the rows of matrix i
 *   load_transposed(r, row)   the same with .trans
 *   exchange(x, bit)          the x of lane l ^ bit
 *   any_lane(condition)
 *   copy_async(to, from, n)   n of 16 aligned bytes to shared memory, and zeros for the rest
 *   commit_copies()           closes a group of the thread's copies
 *   await_copies<N>()         until no more than its latest N groups are unfinished
 *   barrier()                 for the block
 *   pack<TYPE>(low, high), widen<TYPE>(bits), exp2_of(x), count_bits(x) */
#ifndef WH_CUDA_WARP_CUH
#define WH_CUDA_WARP_CUH

#include <math.h>

#include "writehead/attention.h"
extern "C" {
#include "cuda/launches.h"
}

#ifndef __CUDACC__
#include "warp_model.h"
#else

#define KERNEL(blocks) __global__ __launch_bounds__(WH_THREADS, blocks) void
#define ARGUMENT(type) const __grid_constant__ type
#define DEVICE __device__ __forceinline__
#define UNROLLED_FOR _Pragma("unroll") for
#define ROLLED_FOR _Pragma("unroll 1") for

DEVICE int thread_number() { return threadIdx.x; }
DEVICE int block_number() { return blockIdx.x; }
DEVICE int block_count() { return gridDim.x; }
DEVICE int count_bits(unsigned x) { return __popc(x); }
DEVICE void barrier() { __syncthreads(); }
DEVICE bool any_lane(bool condition) { return __any_sync(~0U, condition); }
template <typename T> DEVICE T exchange(T x, int bit) { return __shfl_xor_sync(~0U, x, bit); }

DEVICE char *shared_memory() {
    extern __shared__ __align__(16) char memory[];
    return memory;
}

DEVICE uint32_t shared_address(const void *pointer) { return __cvta_generic_to_shared(pointer); }

#define MMA(type)                                                                                  \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                    \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                 \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                  \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

template <wh_type TYPE>
DEVICE void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    if (TYPE == WH_BF16) MMA("bf16");
    else MMA("f16");
}

#define LOAD_MATRICES(form)                                                                        \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];"        \
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])                                  \
                 : "r"(shared_address(row))                                                        \
                 : "memory")

DEVICE void load_matrices(uint32_t (&r)[4], const char *row) { LOAD_MATRICES(""); }
DEVICE void load_transposed(uint32_t (&r)[4], const char *row) { LOAD_MATRICES(".trans"); }

DEVICE void copy_async(char *to, const char *from, int bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(__cvta_generic_to_global(from)), "r"(bytes)
                 : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int N> DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(N) : "memory");
}

template <wh_type TYPE> DEVICE uint32_t pack(float low, float high) {
    uint32_t pair;
    if (TYPE == WH_BF16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

template <wh_type TYPE> DEVICE float widen(uint16_t bits) {
    float x = __uint_as_float((uint32_t)bits << 16);
    if (TYPE == WH_F16) asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

DEVICE float exp2_of(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

#endif

DEVICE int lane_number() { return thread_number() % WH_WARP; }
DEVICE int warp_number() { return thread_number() / WH_WARP; }

#endif
