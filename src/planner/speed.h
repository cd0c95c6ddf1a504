/* The work of one decode step, and the least time that a machine needs for it. */
#ifndef WH_PLANNER_SPEED_H
#define WH_PLANNER_SPEED_H

#include "model/parameters.h"
#include "planner/footprint.h"

typedef struct wh_work {
    double bytes;      /* read from memory */
    double operations; /* multiplications plus additions */
} wh_work;

/* Q K^T and P V in every layer, for the last token of each sequence. */
wh_status wh_attention_work(const wh_outline *outline, const wh_workload *workload, wh_work *work);

/* The products with the weights, which take weight_bytes in all and are read once for the batch. */
wh_work wh_weights_work(const wh_parameters *parameters, double weight_bytes, int batch);

/* rates holds a second's work. Its operations may be 0, for no limit. */
bool wh_bytes_bind(wh_work work, wh_work rates);
double wh_least_seconds(wh_work work, wh_work rates);

#endif
