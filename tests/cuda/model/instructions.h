/* PTX's warp-wide instructions, conversions and asynchronous copies. */
#ifndef TESTS_MODEL_INSTRUCTIONS_H
#define TESTS_MODEL_INSTRUCTIONS_H

#include "writehead/base.h"

uint32_t model_pack(wh_type type, float low, float high);
float model_widen(wh_type type, uint16_t bits);

bool model_any(bool condition);
void model_shuffle(void *word, int from_lane);
void model_mma(wh_type type, float c[4], const uint32_t a[4], uint32_t b0, uint32_t b1);

void model_mma_int8(int32_t c[4], const uint32_t a[4], uint32_t b0, uint32_t b1);

/* A warp's part in a wgmma. With `a` in registers b is transposed, and a_descriptor is not used. */
typedef struct model_product {
    wh_type type;
    int columns;
    bool adds;
    float *c;
    const uint32_t *a;
    uint64_t a_descriptor, b_descriptor;
} model_product;

void model_group_product(model_product product);

/* Rows that share a bank of shared memory are a fault here, though only slow on a GPU. */
void model_load_matrices(uint32_t r[4], const char *row, bool transposed);

/* A copy spoils its target at once, and lands only when it is waited for. */
void model_copy(char *to, const char *from, bool is_read);
void model_commit(void);
void model_await(int unfinished);
void model_end_copies(void);

#endif
