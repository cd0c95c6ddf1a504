/* How many weights a model has, and whether they fit in memory, from its configuration alone. */
#ifndef WH_MODEL_FIT_H
#define WH_MODEL_FIT_H

#include "model/architecture.h"

/* The elements of all the matrices. */
size_t wh_count_weights(const wh_architecture *a);

/* Those that a pass over this many tokens reads, if each token chooses its experts at random. */
size_t wh_count_read_weights(const wh_architecture *a, int tokens);

/* WH_NO_MEMORY, with the sizes and the remedy, unless the weights fit in `available` bytes. */
wh_status wh_check_fit(const wh_architecture *a, const char *name, wh_type type, size_t available);

#endif
