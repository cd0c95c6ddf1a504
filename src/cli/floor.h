/* The machine's limits, measured with loops that do nothing else. */
#ifndef WH_CLI_FLOOR_H
#define WH_CLI_FLOOR_H

#include "writehead/base.h"

/* Bytes a second that `threads` threads read from a block of memory of this size. */
wh_status floor_bandwidth(size_t bytes, int threads, double *rate);

/* Multiplications plus additions a second, in the products that serve tensors of this type. */
wh_status floor_arithmetic(wh_type type, int threads, double *rate);

#endif
