/* Converts a checkpoint to fewer KV heads, and measures what that costs. */
#ifndef WH_CONVERT_CONVERSION_H
#define WH_CONVERT_CONVERSION_H

#include "convert/quality.h"
#include "convert/texts.h"

typedef struct wh_conversion_desc {
    wh_model_desc model;
    int kv_heads;
    bool mean; /* pool neighbouring heads, and do not calibrate */
    wh_named_text calibration, evaluation;
    int tokens;  /* to calibrate on; 0: in proportion to the model's width */
    int context; /* tokens in a window; 0: the model's context, but with RoPE at most 1024 */
    int threads;
    wh_watcher watcher;
} wh_conversion_desc;

enum { WH_ORIGINAL_CACHES = 3, WH_CONVERTED_CACHES = 2 };

typedef struct wh_conversion_report {
    int heads, kv_heads_before, kv_heads;
    const char *family;                   /* of the result */
    int64_t given_tokens, sampled_tokens; /* that it was calibrated on */
    wh_report_text text;
    int64_t scored_tokens;
    int decode_context; /* the tokens in the cache while decoding was timed */
    /* With a cache of the checkpoint's type, then int8, then int4. */
    wh_quality original[WH_ORIGINAL_CACHES], converted[WH_CONVERTED_CACHES];
} wh_conversion_report;

typedef struct wh_conversion wh_conversion;

/* Refuses what it can without fetching any weights. desc's model and watcher must outlive it. */
wh_status wh_conversion_open(const wh_conversion_desc *desc, wh_conversion **conversion);
void wh_conversion_destroy(wh_conversion *conversion);

/* Writes the new checkpoint into an empty folder, all the way to the disk. Call it once. */
wh_status wh_conversion_write(wh_conversion *c, const char *folder, wh_conversion_report *report);

/* Then completes the report, by scoring the result as users will load it: from its folder, which
 * may have been renamed. */
wh_status wh_conversion_score(wh_conversion *c, const char *folder, wh_conversion_report *report);

#endif
