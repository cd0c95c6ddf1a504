/* Whether a model's weights fit in memory. */
#ifndef WH_MODEL_FIT_H
#define WH_MODEL_FIT_H

#include "writehead/base.h"

/* WH_NO_MEMORY, with the sizes and the remedy, unless this many fit in `available` bytes. */
wh_status wh_check_fit(const char *name, double weights, wh_type type, size_t available);

#endif
