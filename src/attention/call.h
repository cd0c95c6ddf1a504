/* One run's arguments, checked against its plan. */
#ifndef WH_ATTENTION_CALL_H
#define WH_ATTENTION_CALL_H

#include "attention/plan.h"

typedef struct wh_call {
    const wh_plan *plan;
    wh_head head;
    wh_view q, out;
    wh_source source;
    wh_extras extras;
    wh_view mask; /* queries are its tokens */
} wh_call;

wh_status wh_call_of(const wh_plan *plan, const wh_tensor *q, const wh_kv *kv, const wh_tensor *out,
                     const wh_extras *extras, wh_call *call);

#endif
