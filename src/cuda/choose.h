/* What a GPU takes, and the kernel that a call gets. */
#ifndef WH_CUDA_CHOOSE_H
#define WH_CUDA_CHOOSE_H

#include "cuda/gpu.h"

/* Refuses, by name, what the kernels lack. */
wh_status wh_choose_kernel(const wh_gpu *gpu, const wh_call *call, const wh_attend_kernel **kernel);

#endif
