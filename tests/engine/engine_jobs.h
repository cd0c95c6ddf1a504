/* Requests on the rig's engines, each with all that has come of it. */
#ifndef WH_TESTS_ENGINE_JOBS_H
#define WH_TESTS_ENGINE_JOBS_H

#include "engine_rig.h"

enum { PAGE = WH_PAGE_TOKENS, CHOICES = 6, JOBS = 16 };

typedef struct job {
    int32_t ids[CHOICES][RIG_CONTEXT];
    int counts[CHOICES];
    /* Of the prompt's scored tokens, and then of the first choice's. */
    wh_logprob tokens[RIG_CONTEXT], best[RIG_CONTEXT];
    int token_count;
    int ended_at; /* a step, from 1 */
    wh_finish finish;
    wh_status status;
    wh_request *request;
} job;

extern job jobs[JOBS];
extern int32_t letters[RIG_CONTEXT]; /* the latest prompt that `ask` made */

/* A request that goes on to max_tokens. */
wh_request_desc ask(int prompt_count, int prompt_seed, int max_tokens);

/* Its events go to jobs[index]. */
job *submit(wh_engine *engine, int index, wh_request_desc desc);
void step(wh_engine *engine, int steps);
void drain(wh_engine *engine);

/* Submits and drains, and asserts that the request succeeded. */
job *run(wh_engine *engine, int index, wh_request_desc desc);

int cached(const job *j);
wh_engine *with_pages(rig_kind kind, int pages);

#endif
