/* Converts a checkpoint to fewer KV heads, and measures what that costs. */
#ifndef WH_CONVERT_CONVERT_H
#define WH_CONVERT_CONVERT_H

#include "checkpoint/files.h"
#include "eval/score.h"

/* ---- A folder that appears whole or not at all, by being renamed ---- */

/* A zeroed struct may be closed. */
typedef struct wh_staging {
    bool open, published;
    int descriptor;        /* of the hidden folder, which is locked while it is in use */
    char path[PATH_MAX];   /* of the hidden folder */
    char target[PATH_MAX]; /* its name to be */
    char parent[PATH_MAX];
    bool made[PATH_MAX]; /* whether the start of `parent` of that length is a folder made for it */
} wh_staging;

/* Refuses a target that exists, or that lies in `source`, which need not be a folder's name.
 * Removes the hidden folders that killed runs have left beside the target, but never the source. */
wh_status wh_staging_open(wh_staging *s, const char *target, const char *source);

/* Puts the folder's files on the disk, and renames it. It never replaces anything. */
wh_status wh_staging_publish(wh_staging *s);

/* Unless the folder was published, removes it and the parents that were made for it. A signal
 * handler may call this. */
void wh_staging_close(wh_staging *s);

/* ---- A conversion ---- */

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

typedef struct wh_quality {
    wh_type kv_type;
    size_t token_bytes; /* of the cache */
    double perplexity;
    double divergence;   /* the mean KL(original || this), in nats */
    double decode_speed; /* tokens a second of one sequence, at the end of the first window */
} wh_quality;

typedef struct wh_conversion_desc {
    wh_model_desc model;
    const char *folder; /* the result's, which must not exist */
    int kv_heads;
    bool mean; /* pool neighbouring heads, and do not calibrate */
    wh_named_text calibration, evaluation;
    int tokens;  /* to calibrate on; 0: in proportion to the model's width */
    int context; /* tokens in a window; 0: the model's context, but with RoPE at most 1024 */
    int threads;
    wh_stage_progress progress;
} wh_conversion_desc;

enum { WH_ORIGINAL_CACHES = 3, WH_CONVERTED_CACHES = 2 };

typedef struct wh_conversion_report {
    int heads, kv_heads_before, kv_heads;
    char family[32];                      /* of the result */
    int64_t given_tokens, sampled_tokens; /* that it was calibrated on */
    wh_report_text text;
    int64_t scored_tokens;
    int decode_context; /* the tokens in the cache while decoding was timed */
    /* With a cache of the checkpoint's type, then int8, then int4. */
    wh_quality original[WH_ORIGINAL_CACHES], converted[WH_CONVERTED_CACHES];
} wh_conversion_report;

/* Refuses what it can before it fetches any weights. The result is published before it is scored,
 * so staging->published may be set after a failure. The caller zeroes staging, and closes it. */
wh_status wh_convert_model(const wh_conversion_desc *desc, wh_staging *staging,
                           wh_conversion_report *report);

#endif
