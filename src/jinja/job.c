/* Counts steps, memory and depth against their limits. */
#include "jinja/job.h"

#include <locale.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/sizes.h"
#include "tokenizer/text.h"

enum {
    MAX_DEPTH = 256,
    BASE_STEPS = 10 * 1000 * 1000,
    STEPS_PER_INPUT = 64,
    BASE_BYTES = 64 << 20,
    BYTES_PER_INPUT = 128,
    BASE_OUTPUT = 1 << 20,
    OUTPUT_PER_INPUT = 8,
};

typedef struct wh_block {
    struct wh_block *next;
    _Alignas(max_align_t) char data[];
} block;

static void run_guarded(wh_job *job, void (*work)(wh_job *, void *), void *context) {
    if (!setjmp(job->exit)) work(job, context);
}

wh_status wh_job_run(wh_job *job, size_t input_size, void (*work)(wh_job *job, void *context),
                     void *context) {
    job->max_steps = BASE_STEPS + STEPS_PER_INPUT * input_size;
    job->max_bytes = BASE_BYTES + BYTES_PER_INPUT * input_size;
    job->max_output = BASE_OUTPUT + OUTPUT_PER_INPUT * input_size;
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain) return WH_FAIL(WH_NO_MEMORY, "out of memory for a locale");
    locale_t callers = uselocale(plain);
    run_guarded(job, work, context);
    uselocale(callers);
    freelocale(plain);
    return job->status;
}

void wh_job_free(wh_job *job) {
    while (job->blocks) {
        block *first = job->blocks;
        job->blocks = first->next;
        free(first);
    }
}

void wh_job_fail(wh_job *job, wh_status status, const char *format, ...) {
    char cause[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    cause[wh_utf8_valid_length((wh_span){cause, strlen(cause)})] = '\0'; /* if it was cut short */
    if (job->line) wh_set_error("chat template, line %d: %s", job->line, cause);
    else wh_set_error("%s", cause);
    job->status = status;
    longjmp(job->exit, 1);
}

void *wh_job_allocate(wh_job *job, size_t count, size_t size) {
    size_t bytes = wh_size_add(sizeof(block), wh_size_mul(count, size));
    job->bytes = wh_size_add(job->bytes, bytes);
    if (job->bytes > job->max_bytes)
        wh_job_fail(job, WH_UNSUPPORTED,
                    "it needs over %zu MiB of memory, the limit for this input",
                    job->max_bytes >> 20);
    block *added = calloc(1, bytes);
    if (!added) wh_job_fail(job, WH_NO_MEMORY, "out of memory: %zu bytes for a template", bytes);
    added->next = job->blocks;
    job->blocks = added;
    return added->data;
}

void wh_job_charge(wh_job *job, size_t steps) {
    job->steps = wh_size_add(job->steps, steps);
    if (job->steps > job->max_steps)
        wh_job_fail(job, WH_UNSUPPORTED, "it takes over %zu steps, the limit for this input",
                    job->max_steps);
}

void wh_job_enter(wh_job *job) {
    wh_job_charge(job, 1);
    if (++job->depth > MAX_DEPTH)
        wh_job_fail(job, WH_UNSUPPORTED, "it nests deeper than the limit of %d", MAX_DEPTH);
}
