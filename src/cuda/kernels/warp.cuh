/* What the kernels ask of any GPU. Tests compile the same kernels for the CPU, against a model of
 * these.
 *
 *   mma<TYPE>(c, a, b0, b1)        c[16 x 8] += a[16 x 16] b[16 x 8]: PTX's mma.m16n8k16, into f32
 *   mma_int8(c, a, b0, b1)         the same for int8, and 32 deep: mma.m16n8k32, into int32
 *   load_matrices(r, row)          ldmatrix.x4: lanes 8 i to 8 i + 7 give the rows of matrix i
 *   load_transposed(r, row)        the same with .trans
 *   exchange(x, bit)               the x of lane l ^ bit
 *   from_lane(x, lane), any_lane(condition)
 *   copy_async(to, from, is_read)  16 aligned bytes to shared memory, or else zeros
 *   commit_copies()                closes a group of the thread's copies
 *   await_copies<N>()              until no more than its latest N groups are unfinished
 *   barrier()                      for the block, whose warps may be at different ones
 *   barrier_any(condition)         the same, and whether any thread's condition holds
 *   warp_barrier()                 which also orders the lanes' accesses to memory
 *   count_up(counter)              adds 1 atomically, and gives the count before
 *   allow_later_kernels()          lets the stream's next kernel start before this one ends
 *   await_earlier_kernels()        which every kernel must, before it touches the GPU's memory
 *   pack<TYPE>(low, high), widen<TYPE>(bits), exp2_of(x), count_bits(x) */
#ifndef WH_CUDA_WARP_CUH
#define WH_CUDA_WARP_CUH

#include <math.h>

#include "writehead/attention.h"
extern "C" {
#include "cuda/params.h"
}

#ifndef __CUDACC__
#include "warp_model.h"
#else

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define ON_HOPPER true
#else
#define ON_HOPPER false
#endif

/* Whether Hopper's attend kernels, or the others, are compiled for this architecture. */
#define HAS_CODE(for_hopper) ((for_hopper) == ON_HOPPER)

#define KERNEL(threads) __global__ __launch_bounds__(threads, 1) void
#define ARGUMENT(type) const __grid_constant__ type
#define DEVICE __device__ __forceinline__
#define UNROLLED_FOR _Pragma("unroll") for
#define ROLLED_FOR _Pragma("unroll 1") for

/* Volatile on Hopper, or every address would be worked out before the first task, and spilt. */
DEVICE unsigned thread_number() {
    unsigned number = threadIdx.x;
    if constexpr (ON_HOPPER) asm volatile("mov.u32 %0, %%tid.x;" : "=r"(number));
    return number;
}

DEVICE int block_number() { return blockIdx.x; }
DEVICE int block_count() { return gridDim.x; }
DEVICE int count_bits(unsigned x) { return __popc(x); }
DEVICE void warp_barrier() { __syncwarp(); }
DEVICE int count_up(int *counter) { return atomicAdd(counter, 1); }
DEVICE uint32_t from_lane(uint32_t x, int lane) { return __shfl_sync(~0U, x, lane); }
DEVICE bool any_lane(bool condition) { return __any_sync(~0U, condition); }
template <typename T> DEVICE T exchange(T x, int bit) { return __shfl_xor_sync(~0U, x, bit); }

DEVICE void barrier() { asm volatile("barrier.sync 0;" ::: "memory"); }

DEVICE bool barrier_any(bool condition) {
    int any = condition;
    asm volatile("{.reg .pred p; setp.ne.s32 p, %0, 0; barrier.red.or.pred p, 0, p; "
                 "selp.s32 %0, 1, 0, p;}"
                 : "+r"(any)::"memory");
    return any;
}

DEVICE void allow_later_kernels() {
    if constexpr (ON_HOPPER) asm volatile("griddepcontrol.launch_dependents;");
}

DEVICE void await_earlier_kernels() {
    if constexpr (ON_HOPPER) asm volatile("griddepcontrol.wait;" ::: "memory");
}

DEVICE char *shared_memory() {
    extern __shared__ __align__(1024) char memory[];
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

DEVICE void mma_int8(int32_t (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

#define LOAD_MATRICES(form)                                                                        \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];"        \
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])                                  \
                 : "r"(shared_address(row))                                                        \
                 : "memory")

DEVICE void load_matrices(uint32_t (&r)[4], const char *row) { LOAD_MATRICES(""); }
DEVICE void load_transposed(uint32_t (&r)[4], const char *row) { LOAD_MATRICES(".trans"); }

DEVICE void copy_async(char *to, const char *from, bool is_read) {
    asm volatile("{.reg .pred p; setp.eq.s32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], "
                 "[%1], 16, p;}" ::"r"(shared_address(to)),
                 "l"(__cvta_generic_to_global(from)), "r"(int{is_read})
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

DEVICE unsigned lane_number() { return thread_number() % WH_WARP; }
DEVICE unsigned warp_number() { return thread_number() / WH_WARP; }

template <typename T> DEVICE T *from_lane(T *pointer, int lane) {
    uint64_t bits = (uintptr_t)pointer, low = from_lane((uint32_t)bits, lane);
    return (T *)((uint64_t)from_lane((uint32_t)(bits >> 32), lane) << 32 | low);
}

/* Of a value that is the same in every lane. The compiler then knows so, and keeps it, and what
 * follows from it, in the warp's own registers. */
template <typename T> DEVICE T uniform(T x) { return from_lane(x, 0); }

/* What follows from this is not worked out before a loop, to take up registers all through it. */
DEVICE unsigned fresh_lane_number() { return from_lane(lane_number(), lane_number()) % WH_WARP; }

DEVICE int least(int a, int b) { return a < b ? a : b; }
DEVICE int most(int a, int b) { return a > b ? a : b; }

/* A kernel's first step. Lists that it holds can be read while earlier kernels still run. */
DEVICE const char *open_lists(const wh_lists &lists) {
    allow_later_kernels();
    if (!lists.uploaded) return (const char *)lists.held;
    await_earlier_kernels();
    return lists.uploaded;
}

/* ---- Single elements of any float type, in the GPU's memory ---- */

DEVICE int element_bytes(wh_type type) { return type == WH_F32 ? 4 : 2; }

DEVICE float load_element(wh_type type, const char *row, int index) {
    if (type == WH_F32) return ((const float *)row)[index];
    uint16_t bits = ((const uint16_t *)row)[index];
    return type == WH_BF16 ? widen<WH_BF16>(bits) : widen<WH_F16>(bits);
}

DEVICE void store_element(wh_type type, char *row, int index, float x) {
    if (type == WH_F32) ((float *)row)[index] = x;
    else ((uint16_t *)row)[index] = type == WH_BF16 ? pack<WH_BF16>(x, 0) : pack<WH_F16>(x, 0);
}

/* What makes the Walsh-Hadamard transform of a whole block, or of half of one, orthonormal. */
DEVICE float rotation_scale(bool whole) { return whole ? 0.176776695f : 0.25f; }

#endif
