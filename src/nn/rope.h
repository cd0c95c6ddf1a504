/* Rotary position embedding: a layer's frequencies, and each token's angles. */
#ifndef WH_NN_ROPE_H
#define WH_NN_ROPE_H

#include "kernels/kernels.h"
#include "writehead/rope.h"

typedef struct wh_rotation {
    wh_rope_style style;
    int pairs;  /* 0 without RoPE */
    float gain; /* of the cosines and sines */
    float frequencies[WH_MAX_DIM / 2];
} wh_rotation;

wh_status wh_rotation_of(const wh_rope *rope, int head_dim, wh_rotation *rotation);

bool wh_rotation_equal(const wh_rotation *a, const wh_rotation *b);

/* angles is [cosines, sines][pairs]. */
void wh_rotation_angles(const wh_rotation *rotation, int position, float *angles);

/* Turns the pairs that start at x, in place. */
static inline void wh_rotate(const wh_kernels *kernels, const wh_rotation *rotation,
                             const float *angles, float *x) {
    kernels->rope(x, angles, angles + rotation->pairs, rotation->pairs,
                  rotation->style == WH_ROPE_INTERLEAVED);
}

#endif
