/* Divides a plan's parties into a GPU's tasks. */
#ifndef WH_CUDA_TASKS_H
#define WH_CUDA_TASKS_H

#include "cuda/launches.h"

typedef struct wh_gpu_work {
    wh_division division;
    int64_t states;
    bool carries; /* some task folds several segments */
} wh_gpu_work;

/* Fills in parties[plan->party_count]. Each of the workers takes one task at a time. */
wh_gpu_work wh_make_tasks(const wh_plan *plan, const wh_attend_kernel *kernel, int workers,
                          wh_party_work *parties);

#endif
