/* One run's arguments, checked against its plan. */
#ifndef WH_ATTENTION_CALL_H
#define WH_ATTENTION_CALL_H

#include <math.h>

#include "attention/plan.h"

typedef struct wh_call {
    const wh_plan *plan;
    wh_head head;
    wh_view q, out;
    wh_source source;
    wh_extras extras;
    wh_view mask; /* queries are its tokens */
    /* For the backward pass: out and lse are not written, and rows whose lse is coarse get these.
     */
    wh_normalizer *normalizers;
} wh_call;

/* Whether weights found from this log-sum-exp could be off by more than a part in 10^4. */
static inline bool wh_is_coarse(float lse) { return fabsf(lse) > 1024 && isfinite(lse); }

wh_status wh_call_of(const wh_plan *plan, const wh_tensor *q, const wh_kv *kv, const wh_tensor *out,
                     const wh_extras *extras, wh_call *call);

void wh_run_call(wh_call *call);

#endif
