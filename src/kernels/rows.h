/* What the row kernels take: norms and activations. */
#ifndef WH_KERNELS_ROWS_H
#define WH_KERNELS_ROWS_H

#include "writehead/base.h"

typedef struct wh_norm {
    int width;
    bool centered; /* LayerNorm subtracts the mean; RMSNorm does not */
    float epsilon;
    float *weight; /* [width] */
    float *bias;   /* [width], or NULL */
} wh_norm;

typedef enum wh_activation { WH_SILU, WH_GELU_TANH, WH_GELU } wh_activation;

#endif
