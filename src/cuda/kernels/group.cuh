/* Hopper's products, which a group of four warps does together and asynchronously. Each warp has 16
 * of the 64 rows, laid out over its lanes as by mma. Tests have a model of these, as of warp.cuh.
 *   group_product<TYPE, ADDS>(c, a, b)     c[64 x N] (+)= a[64 x 16] b[N x 16]^T, by descriptors
 *   group_product_of<TYPE, ADDS>(c, a, b)  c[64 x 64] (+)= a[64 x 16] b[16 x 64], a in registers
 *   begin_products(), commit_products()    before and after a batch
 *   await_products<N>(c)                   until no more than the latest N batches are unfinished
 *   publish_to_products()                  between writing shared memory and the barrier
 *   give_registers<N>(), take_registers<N>()  so that each of the group's threads has N */
#ifndef WH_CUDA_GROUP_CUH
#define WH_CUDA_GROUP_CUH

#include "cuda/kernels/warp.cuh"

/* Of rows of 128 bytes, swizzled as in tiles.cuh. Both its strides are those of 8 rows. Adding 1
 * moves it on by a chunk. */
DEVICE uint64_t descriptor_of(const char *rows) {
    constexpr uint64_t EIGHT_ROWS = 8 * 128 / WH_CHUNK, SWIZZLE_128 = 1;
    uint32_t low = uniform(shared_address(rows) / WH_CHUNK | (uint32_t)EIGHT_ROWS << 16);
    return low | EIGHT_ROWS << 32 | SWIZZLE_128 << 62;
}

#ifdef __CUDACC__

#define TILE(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define TILES(i)                                                                                   \
    TILE(i), TILE(i + 1), TILE(i + 2), TILE(i + 3), TILE(i + 4), TILE(i + 5), TILE(i + 6),         \
        TILE(i + 7)
#define TEN(n)                                                                                     \
    "%" #n "0,%" #n "1,%" #n "2,%" #n "3,%" #n "4,%" #n "5,%" #n "6,%" #n "7,%" #n "8,%" #n "9,"
#define SUMS_64 "{" TEN() TEN(1) TEN(2) "%30,%31},"
#define SUMS_128 "{" TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60,%61,%62,%63},"
#define WGMMA_IN(type, n, operands, ...)                                                           \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                   \
                 " " SUMS_##n operands __VA_ARGS__)
#define WGMMA(...)                                                                                 \
    if (TYPE == WH_BF16) WGMMA_IN("bf16", __VA_ARGS__);                                            \
    else WGMMA_IN("f16", __VA_ARGS__)

template <wh_type TYPE, bool ADDS>
DEVICE void group_product(float (&c)[8][4], uint64_t a, uint64_t b) {
    WGMMA(64, "%32, %33, %34, 1, 1, 0, 0;", : TILES(0) : "l"(a), "l"(b), "n"(int{ADDS}));
}

template <wh_type TYPE, bool ADDS>
DEVICE void group_product(float (&c)[16][4], uint64_t a, uint64_t b) {
    WGMMA(128, "%64, %65, %66, 1, 1, 0, 0;", : TILES(0), TILES(8) : "l"(a), "l"(b), "n"(int{ADDS}));
}

template <wh_type TYPE, bool ADDS>
DEVICE void group_product_of(float (&c)[8][4], const uint32_t (&a)[4], uint64_t b) {
    WGMMA(64, "{%32, %33, %34, %35}, %36, %37, 1, 1, 1;",
          : TILES(0)
          : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{ADDS}));
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/* The compiler does not know that c changes here. */
template <int N, int TILE_COUNT> DEVICE void await_products(float (&c)[TILE_COUNT][4]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(N) : "memory");
    UNROLLED_FOR (int i = 0; i < TILE_COUNT; i++) asm volatile("" : TILE(i)::"memory");
}

template <int COUNT> DEVICE void give_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT> DEVICE void take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

DEVICE void publish_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

#endif

#endif
