/* The engine's loop. It wakes the event loop at most once a step for all the tokens, since every
 * wake takes a core from the kernels. */
#include "server/stepper.h"

#include <stdlib.h>

#include "base/memory.h"
#include "server/events.h"

/* The events of an answer that is not streamed are posted once they come to this much. */
enum { BATCH_BYTES = 32 << 10 };

typedef struct run run;

/* One prompt of a job, as the engine knows it. */
typedef struct part {
    run *run;
    wh_request *request;
} part;

/* A job that has been submitted. */
struct run {
    job *job;
    int open_prompts;
    bool paused, announced, has_token;
    run *next;
    part parts[]; /* [job->request.prompt_count] */
};

/* ---- Starting and ending ---- */

static void withdraw(run *r) {
    for (int i = 0; i < r->job->request.prompt_count; i++) {
        wh_request_release(r->parts[i].request);
        r->parts[i].request = NULL;
    }
}

static void fail(run *r, problem kind) {
    job_fail(r->job, kind);
    withdraw(r);
}

static problem problem_of(wh_status status) {
    return status == WH_NO_MEMORY ? PROBLEM_MEMORY : PROBLEM_INTERNAL;
}

static wh_status submit(const service *s, run *r) {
    job *j = r->job;
    void *users[WH_MAX_CHOICES];
    wh_request *requests[WH_MAX_CHOICES];
    for (int i = 0; i < j->request.prompt_count; i++) users[i] = &r->parts[i];
    WH_TRY(request_submit(&j->request, s, users, requests));
    for (int i = 0; i < j->request.prompt_count; i++) r->parts[i] = (part){r, requests[i]};
    r->open_prompts = j->request.prompt_count;
    j->progress.stage = JOB_RUNNING;
    return WH_OK;
}

static void admit(stepper *s, job *j, run **runs) {
    run *r = wh_calloc(1, sizeof *r + j->request.prompt_count * sizeof *r->parts, "the request");
    if (!r) {
        job_fail(j, PROBLEM_MEMORY);
        mailbox_post(s->mailbox, j);
        mailbox_ring(s->mailbox);
        return;
    }
    r->job = j;
    r->next = *runs;
    *runs = r;
    wh_status status = submit(s->service, r);
    if (status != WH_OK) fail(r, problem_of(status));
}

/* Acts on what the event loop has said since the last step. */
static void obey(const stepper *s, run *r) {
    job *j = r->job;
    if (j->progress.stage == JOB_ENDED) return;
    if (j->abandoned || s->cut_short) {
        wh_set_error("the server shut down before the answer was complete");
        fail(r, PROBLEM_STOPPING);
    } else if (j->paused != r->paused) {
        r->paused = !r->paused;
        for (int i = 0; i < j->request.prompt_count; i++)
            wh_request_pause(r->parts[i].request, r->paused);
    }
}

/* ---- Steps ---- */

static void take_event(stepper *s, const wh_event *event) {
    part *p = event->user;
    run *r = p->run;
    if (event->kind == WH_EVENT_TOKEN && !r->has_token) {
        r->has_token = true;
        metrics_time_since(s->metrics, METRICS_FIRST_TOKEN, r->job->arrived);
    }
    wh_status status = event->status == WH_OK
                           ? events_put(r->job->events, (int)(p - r->parts), event)
                           : WH_FAIL(event->status, "%s", event->error);
    if (status != WH_OK) {
        fail(r, problem_of(status));
    } else if (event->kind == WH_EVENT_END && --r->open_prompts == 0) {
        metrics_time_since(s->metrics, METRICS_REQUEST, r->job->arrived);
        r->job->progress.stage = JOB_ENDED;
        withdraw(r);
    }
}

static void step(stepper *s) {
    wh_engine *engine = s->service->engine;
    (void)wh_engine_step(engine); /* it fails only if events were left unread */
    for (wh_event event; wh_engine_next_event(engine, &event);) take_event(s, &event);
}

/* The metrics come first, so that a client who has its answer finds it counted. */
static void publish(stepper *s, run **runs) {
    wh_engine_stats stats = wh_engine_get_stats(s->service->engine);
    metrics_set_engine(s->metrics, &stats);
    bool posted = false;
    while (*runs) {
        run *r = *runs;
        bool ended = r->job->progress.stage == JOB_ENDED;
        size_t news = evbuffer_get_length(r->job->events);
        if (ended || (r->job->request.stream ? news || !r->announced : news >= BATCH_BYTES)) {
            mailbox_post(s->mailbox, r->job);
            posted = r->announced = true;
        }
        if (ended) *runs = r->next, free(r);
        else runs = &r->next;
    }
    if (posted) mailbox_ring(s->mailbox);
}

void stepper_run(stepper *s) {
    wh_engine *engine = s->service->engine;
    run *runs = NULL;
    publish(s, &runs);
    while (!s->queue.closed) {
        bool idle = !wh_engine_has_work(engine);
        for (job *j; (j = job_queue_take(&s->queue, idle)); idle = false) admit(s, j, &runs);
        for (run *r = runs; r; r = r->next) obey(s, r);
        publish(s, &runs);
        if (!wh_engine_has_work(engine)) continue;
        step(s);
        publish(s, &runs);
    }
    for (run *next; runs; runs = next) {
        next = runs->next;
        withdraw(runs);
        free(runs);
    }
}
