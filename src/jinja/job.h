/* One parse or one rendering of a template: its memory, its limits and its way out.
 *
 * The job owns every allocation, so a failure anywhere jumps straight back to wh_job_run, and the
 * interpreter's functions return values instead of statuses. */
#ifndef WH_JINJA_JOB_H
#define WH_JINJA_JOB_H

#include <setjmp.h>

#include "base/error.h"

typedef struct wh_job {
    struct wh_block *blocks;
    size_t steps, bytes; /* used so far */
    size_t max_steps, max_bytes, max_output;
    int depth;
    int line;              /* of the template, for messages; 0 for none */
    int64_t time;          /* what strftime_now shows */
    double largest_number; /* of those that a parsed template spells out */
    wh_status status;
    jmp_buf exit;
} wh_job;

/* Runs work on a zeroed job, in the C locale, with limits that grow linearly with input_size. What
 * it allocated stays until wh_job_free, also after a failure. */
wh_status wh_job_run(wh_job *job, size_t input_size, void (*work)(wh_job *job, void *context),
                     void *context);
void wh_job_free(wh_job *job);

_Noreturn void wh_job_fail(wh_job *job, wh_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Zeroed memory for count elements. */
void *wh_job_allocate(wh_job *job, size_t count, size_t size);

/* A step is one node of the template, or one element that is copied or compared. */
void wh_job_charge(wh_job *job, size_t steps);

/* Every recursive function calls these around its work, which also costs a step. */
void wh_job_enter(wh_job *job);
static inline void wh_job_leave(wh_job *job) { job->depth--; }

#endif
