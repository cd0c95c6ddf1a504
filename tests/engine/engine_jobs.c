/* Submits requests, and records their events. */
#include "engine_jobs.h"

#include <math.h>
#include <string.h>

job jobs[JOBS];
int32_t letters[RIG_CONTEXT];
static const wh_logit_bias no_poison = {ID_POISON, -INFINITY};

wh_request_desc ask(int prompt_count, int prompt_seed, int max_tokens) {
    return (wh_request_desc){rig_prompt(letters, prompt_count, prompt_seed),
                             .max_tokens = max_tokens, .ignore_eos = true,
                             .sampling = {.biases = &no_poison, .bias_count = 1, .temperature = 1}};
}

job *submit(wh_engine *engine, int index, wh_request_desc desc) {
    job *j = desc.user = memset(&jobs[index], 0, sizeof *jobs);
    if (wh_engine_submit(engine, &desc, &j->request) != WH_OK) fail_msg("%s", wh_last_error());
    return j;
}

static void record(job *j, const wh_event *event) {
    if (event->kind == WH_EVENT_TOKEN) {
        j->ids[event->choice][j->counts[event->choice]++] = event->token.id;
        j->finish = event->finish;
    }
    if (event->choice > 0) return;
    if (event->top_count) j->best[j->token_count] = event->top[0];
    j->tokens[j->token_count++] = event->token;
}

void step(wh_engine *engine, int steps) {
    for (; steps > 0 && wh_engine_has_work(engine); steps--) {
        assert_int_equal(wh_engine_step(engine), WH_OK);
        for (wh_event event; wh_engine_next_event(engine, &event);) {
            job *j = event.user;
            assert_int_equal(j->ended_at, 0);
            j->status = event.status;
            if (event.kind != WH_EVENT_END) record(j, &event);
            else j->ended_at = (int)wh_engine_get_stats(engine).steps;
        }
    }
}

void drain(wh_engine *engine) {
    step(engine, 10000);
    assert_idle(engine);
}

job *run(wh_engine *engine, int index, wh_request_desc desc) {
    job *j = submit(engine, index, desc);
    drain(engine);
    assert_int_equal(j->status, WH_OK);
    return j;
}

int cached(const job *j) { return wh_request_get_usage(j->request).cached_tokens; }

wh_engine *with_pages(rig_kind kind, int pages) {
    return rig_engine(kind, (wh_engine_desc){.kv_bytes = rig_bytes(0, 0, pages * PAGE)});
}
