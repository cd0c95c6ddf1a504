/* The arithmetic of LoRA: a stored matrix with a low-rank term added to it. */
#ifndef WH_MODEL_LORA_H
#define WH_MODEL_LORA_H

#include "nn/linear.h"

/* merged[i][j] = base[i][j] + scale * (the sum over k < rank of left[k][i] * right[k][j]) */
typedef struct wh_lora {
    const void *base; /* the address of [rows][columns]; NULL: zeros */
    wh_type base_type;
    int64_t columns;
    int rank;
    float scale;
    const float *left; /* [rank][rows], whose lines lie left_stride apart */
    int64_t left_stride;
    const float *right; /* [rank][columns] */
} wh_lora;

/* Elements first to first + count - 1 of the merged matrix. They are f32, so that a small term is
 * rounded only once, when the matrix is packed. */
void wh_lora_merge(const wh_lora *lora, const wh_weight_reader *reader, int64_t first,
                   int64_t count, float *merged);

#endif
