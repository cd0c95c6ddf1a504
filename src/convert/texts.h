/* Chooses the tokens that a conversion calibrates on, and the others that its report scores. */
#ifndef WH_CONVERT_TEXTS_H
#define WH_CONVERT_TEXTS_H

#include "convert/corpus.h"

/* A user's text. A zeroed struct is none. */
typedef struct wh_named_text {
    const char *name; /* for messages */
    const char *text;
} wh_named_text;

typedef enum wh_report_text {
    WH_REPORT_SAMPLED,  /* the original model wrote it */
    WH_REPORT_HELD_OUT, /* the end of the calibration text */
    WH_REPORT_GIVEN,
} wh_report_text;

/* Fill in the first three. */
typedef struct wh_texts {
    wh_corpus_source source;
    int window;     /* the most tokens in one */
    int64_t wanted; /* tokens to calibrate on; it may be 0 */

    wh_corpus calibration, report;
    wh_report_text report_text;
    int64_t given_tokens, sampled_tokens; /* of the calibration */
} wh_texts;

/* Takes what it can from the user's texts. The model need not be loaded. */
wh_status wh_texts_read(wh_texts *t, wh_named_text calibration, wh_named_text evaluation);

/* Has the loaded model write what is still missing. */
wh_status wh_texts_complete(wh_texts *t);

void wh_texts_free(wh_texts *t);

#endif
