/* ggml's CPU back end, with our attention inside it. */
#ifndef WH_GGML_BACKEND_H
#define WH_GGML_BACKEND_H

#include "host.h"

/* Makes one of ggml's CPU back ends use our attention, until it is freed. Without the memory for
 * that, it says so and leaves the back end as it was. */
void wh_ggml_extend(ggml_backend_t cpu);

#endif
