/* Values as text: what Python's str and json.dumps write. */
#ifndef WH_JINJA_PRINT_H
#define WH_JINJA_PRINT_H

#include "jinja/value.h"

wh_value wh_value_to_string(wh_job *job, wh_value value);

/* Strings, except that indent is ABSENT for one line. */
typedef struct wh_json_style {
    wh_value indent, comma, colon;
    bool ascii;
} wh_json_style;

wh_value wh_value_to_json(wh_job *job, wh_value value, wh_json_style style);

#endif
