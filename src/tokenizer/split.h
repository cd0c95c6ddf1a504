/* Cutting text where a regex matches. */
#ifndef WH_TOKENIZER_SPLIT_H
#define WH_TOKENIZER_SPLIT_H

#include "tokenizer/regex.h"

/* What becomes of a match. */
typedef enum wh_behavior {
    WH_ISOLATED,
    WH_REMOVED,
    WH_MERGED_WITH_PREVIOUS,
    WH_MERGED_WITH_NEXT,
    WH_CONTIGUOUS, /* matches that touch form one piece */
} wh_behavior;

wh_status wh_behavior_parse(const char *name, wh_behavior *behavior);

typedef struct wh_split {
    pcre2_code *regex; /* NULL: the text stays whole */
    wh_behavior behavior;
    bool invert; /* the behavior applies to what lies between the matches */
} wh_split;

/* The sink may use the matcher too. */
wh_status wh_split_run(const wh_split *split, wh_matcher *matcher, wh_span text, wh_sink sink);

#endif
