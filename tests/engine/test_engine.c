/* The engine's rules, one at a time: answers, reuse, a full pool, failures and refusals. */
#include <math.h>
#include <string.h>

#include "base/sizes.h"
#include "engine_rig.h"

enum { PAGE = WH_PAGE_TOKENS, CHOICES = 6 };

/* ---- A request, and all that has come of it ---- */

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

static job jobs[16];
static int32_t letters[RIG_CONTEXT];
static const wh_logit_bias no_poison = {ID_POISON, -INFINITY};

/* A request that goes on to max_tokens. */
static wh_request_desc ask(int prompt_count, int prompt_seed, int max_tokens) {
    return (wh_request_desc){rig_prompt(letters, prompt_count, prompt_seed),
                             .max_tokens = max_tokens, .ignore_eos = true,
                             .sampling = {.biases = &no_poison, .bias_count = 1, .temperature = 1}};
}

static job *submit(wh_engine *engine, int index, wh_request_desc desc) {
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

static void step(wh_engine *engine, int steps) {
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

static void drain(wh_engine *engine) {
    step(engine, 10000);
    assert_idle(engine);
}

static job *run(wh_engine *engine, int index, wh_request_desc desc) {
    job *j = submit(engine, index, desc);
    drain(engine);
    assert_int_equal(j->status, WH_OK);
    return j;
}

static int cached(const job *j) { return wh_request_get_usage(j->request).cached_tokens; }

static wh_engine *with_pages(rig_kind kind, int pages) {
    return rig_engine(kind, (wh_engine_desc){.kv_bytes = rig_bytes(0, 0, pages * PAGE)});
}

/* ---- Answers ---- */

/* Every row's logits, from one plain pass. */
static void compute_logits(rig_kind kind, int32_t count, float *logits) {
    wh_cache *cache;
    wh_sequence *sequence;
    wh_pass *pass;
    int32_t rows[RIG_CONTEXT];
    for (int i = 0; i < count; i++) rows[i] = i;
    assert_int_equal(wh_model_create_cache(rig_model(kind), 0, 0, count, &cache), WH_OK);
    assert_int_equal(wh_sequence_create(cache, &sequence), WH_OK);
    assert_int_equal(wh_pass_create(&pass), WH_OK);
    wh_batch batch = {1, &sequence, &count, letters, count, rows, logits, 1};
    assert_int_equal(wh_model_forward(rig_model(kind), pass, &batch), WH_OK);
    wh_pass_destroy(pass);
    wh_cache_destroy(cache);
}

static void logprobs_are_the_models_own_for_the_prompt_and_the_answer(void **state) {
    (void)state;
    static float logits[200][RIG_VOCABULARY];
    for (rig_kind kind = 0; kind < RIG_KINDS; kind++) {
        wh_engine *engine = rig_engine(kind, (wh_engine_desc){.prefill_chunk = 50});
        run(engine, 0, ask(150, 1, 1));
        wh_request_desc desc = ask(150, 1, 50);
        desc.logprobs = desc.prompt_logprobs = true;
        desc.top_logprobs = 2;
        desc.sampling.presence_penalty = desc.sampling.temperature = 3;
        job *j = run(engine, 0, desc);
        assert_true(j->token_count == 199 && j->finish == WH_FINISH_LENGTH && cached(j) == 0);

        memcpy(letters + 150, j->ids[0], 50 * sizeof *letters);
        compute_logits(kind, 200, *logits);
        for (int row = 0; row < 199; row++) {
            double total = 0;
            int best = 0, id = letters[row + 1];
            for (int i = 0; i < RIG_VOCABULARY; i++) total += exp((double)logits[row][i]);
            for (int i = 0; i < ID_FIRST_ADDED; i++)
                best = logits[row][i] > logits[row][best] ? i : best;
            assert_true(id < ID_FIRST_ADDED && j->tokens[row].id == id && j->best[row].id == best);
            assert_true(fabs(j->tokens[row].logprob - logits[row][id] + log(total)) < 1e-5);
            assert_true(fabs(j->best[row].logprob - logits[row][best] + log(total)) < 1e-5);
        }
        wh_engine_destroy(engine);
    }
}

static void an_answer_ends_at_a_stop_id_or_a_limit(void **state) {
    (void)state;
    wh_engine *engine = rig_engine(NO_WINDOW, (wh_engine_desc){.context = 20});
    wh_request_desc desc = ask(12, 1, 0);
    desc.sampling.biases = &(wh_logit_bias){ID_EOS, 100};
    job *j = run(engine, 0, desc);
    assert_true(j->counts[0] == 8 && j->finish == WH_FINISH_CONTEXT);

    desc.stop_ids = (int32_t[]){'?', ID_EOS};
    desc.stop_id_count = 2;
    assert_true(run(engine, 0, desc)->counts[0] == 1 && j->finish == WH_FINISH_STOP_ID);
    desc.stop_id_count = desc.ignore_eos = 0;
    assert_true(run(engine, 0, desc)->counts[0] == 1 && j->finish == WH_FINISH_STOP_ID);

    desc.prompt_only = true;
    assert_int_equal(run(engine, 0, desc)->token_count, 0);
    wh_engine_destroy(engine);
}

static void choices_share_one_prefill_and_have_their_own_streams(void **state) {
    (void)state;
    wh_engine *engine = rig_engine(NO_WINDOW, (wh_engine_desc){0});
    wh_request_desc desc = ask(100, 1, 20);
    desc.choices = CHOICES;
    job *all = run(engine, 0, desc);
    wh_engine_stats stats = wh_engine_get_stats(engine);
    assert_true(stats.steps == 20 && stats.computed_tokens == 100 + CHOICES * 19L);
    assert_int_equal(stats.peak_live_bytes, rig_bytes(0, 0, (1 + CHOICES) * PAGE));
    assert_int_equal(wh_request_get_usage(all->request).generated_tokens, CHOICES * 20);

    desc.choices = 2;
    assert_memory_equal(run(engine, 1, desc)->ids, all->ids, 2 * sizeof *all->ids);
    assert_memory_not_equal(all->ids[0], all->ids[1], sizeof *all->ids);
    desc.sampling.seed = 1;
    assert_memory_not_equal(run(engine, 1, desc)->ids[0], all->ids[1], sizeof *all->ids);
    wh_engine_destroy(engine);
}

/* ---- Reuse ---- */

static void requests_that_arrive_together_compute_their_common_start_once(void **state) {
    (void)state;
    for (int test = 0; test < 2 * RIG_KINDS; test++) {
        int shared = test % 2 ? 9 * PAGE : PAGE; /* over several steps, and within one */
        wh_engine *engine = rig_engine(test / 2, (wh_engine_desc){0});
        for (int i = 0; i < 16; i++) {
            wh_request_desc desc = ask(shared + 10, 100 + i, 5);
            rig_prompt(letters, shared, 1);
            submit(engine, i, desc);
        }
        drain(engine);
        wh_engine_stats stats = wh_engine_get_stats(engine);
        assert_int_equal(stats.computed_tokens, shared + 16 * (10 + 4));
        assert_int_equal(stats.cached_tokens, 15 * shared);
        assert_in_range(stats.steps, 5, 8);
        wh_engine_destroy(engine);
    }
}

static void the_next_turn_reuses_the_answer_too(void **state) {
    (void)state;
    for (rig_kind kind = 0; kind < RIG_KINDS; kind++) {
        wh_engine *engine = rig_engine(kind, (wh_engine_desc){.max_running = 1});
        job *first = run(engine, 0, ask(30, 1, 300));
        wh_request_desc next = ask(350, 1, 1);
        memcpy(letters + 30, first->ids[0], 300 * sizeof *letters);
        assert_int_equal(cached(run(engine, 1, next)), 5 * PAGE);
        wh_engine_destroy(engine);
    }
}

static void only_the_same_tokens_under_the_same_salt_are_reused(void **state) {
    (void)state;
    wh_engine *engine = rig_engine(NO_WINDOW, (wh_engine_desc){0});
    wh_request_desc desc = ask(PAGE, 1, 30);
    letters[5] = 1;
    job *first = run(engine, 0, desc), *again = run(engine, 1, desc);
    assert_true(cached(first) == 0 && cached(again) == PAGE - 1);
    assert_memory_equal(first->ids, again->ids, sizeof first->ids);

    letters[5] += 256;
    assert_int_equal(cached(run(engine, 1, desc)), 0);
    desc.prompt.salt_bytes = 1;
    for (int i = 0; i < 3; i++) {
        desc.prompt.salt = i == 1 ? "b" : "a";
        submit(engine, i, desc);
    }
    drain(engine);
    assert_true(cached(&jobs[0]) == 0 && cached(&jobs[1]) == 0 && cached(&jobs[2]) == PAGE - 1);
    wh_engine_destroy(engine);
}

static void a_snapshot_carries_a_prompt_to_another_engine(void **state) {
    (void)state;
    for (rig_kind kind = 0; kind < RIG_KINDS; kind++) {
        wh_request_desc desc = ask(400, 1, 20);
        desc.snapshot_path = "prompt.kv";
        wh_engine *first = rig_engine(kind, (wh_engine_desc){0}), *second = with_pages(kind, 8);
        run(first, 0, desc);
        assert_int_equal(wh_snapshot_open("prompt.kv", &desc.snapshot), WH_OK);
        submit(second, 2, ask(300, 2, 20)); /* leaves no room to load it at first */
        desc.prompt = rig_prompt(letters, 400, 1);
        assert_int_equal(cached(run(second, 1, desc)), 399);
        assert_memory_equal(jobs[0].ids, jobs[1].ids, sizeof jobs->ids);
        wh_engine_destroy(first);
        wh_engine_destroy(second);
        wh_snapshot_destroy(desc.snapshot);
    }
}

/* ---- Sharing the steps and the pool ---- */

static void a_long_prompt_does_not_hold_up_an_answer(void **state) {
    (void)state;
    wh_engine *engine = rig_engine(NO_WINDOW, (wh_engine_desc){.prefill_chunk = 10});
    job *answering = submit(engine, 0, ask(10, 1, 30)),
        *waiting = submit(engine, 1, ask(700, 2, 1));
    step(engine, 20);
    assert_true(answering->counts[0] == 20 && waiting->counts[0] == 0);
    assert_int_equal(wh_engine_get_stats(engine).computed_tokens, 10 + 19 * (1 + 10));
    wh_engine_destroy(engine);
}

static void a_short_prompt_passes_long_ones_which_go_on_in_turn(void **state) {
    (void)state;
    for (int scored = 0; scored < 2; scored++) {
        wh_engine *engine = rig_engine(NO_WINDOW, (wh_engine_desc){.prefill_chunk = 20});
        const int prompt_counts[] = {700, 700, 30};
        for (int i = 0; i < 3; i++) {
            wh_request_desc desc = ask(prompt_counts[i], i, 1);
            desc.prompt_logprobs = scored;
            submit(engine, i, desc);
            step(engine, 1);
        }
        drain(engine);
        assert_int_equal(jobs[2].ended_at, 2 + 3);
        assert_int_equal(jobs[0].ended_at, wh_ceil_div(700 + 30, 20));
        assert_int_equal(jobs[1].ended_at, wh_ceil_div(700 + 700 + 30, 20));
        wh_engine_destroy(engine);
    }
}

static void short_prompts_without_end_do_not_starve_a_long_one(void **state) {
    (void)state;
    wh_engine *engine = rig_engine(NO_WINDOW, (wh_engine_desc){.prefill_chunk = 20});
    job *longest = submit(engine, 0, ask(150, 0, 1));
    for (int i = 1; i < 16; i++) {
        submit(engine, i, ask(20, i, 1));
        step(engine, 1);
    }
    assert_int_equal(longest->ended_at, 15);
    wh_engine_destroy(engine);
}

static void waiting_for_a_common_start_is_short_and_holds_up_nobody(void **state) {
    (void)state;
    wh_engine *engine = rig_engine(NO_WINDOW, (wh_engine_desc){.prefill_chunk = 32});
    submit(engine, 0, ask(700, 1, 1));
    job *twin = submit(engine, 1, ask(700, 1, 1));
    submit(engine, 2, ask(760, 2, 1));
    job *follower = submit(engine, 3, ask(PAGE + 16, 2, 1));
    job *stranger = submit(engine, 4, ask(16, 3, 1));
    drain(engine);
    assert_int_equal(stranger->ended_at, 1);
    assert_true(follower->ended_at == 1 + 4 + 1 && cached(follower) == PAGE);
    assert_int_equal(cached(twin), 10 * PAGE);
    wh_engine_destroy(engine);
}

/* A client could otherwise tell from its delay what another tenant is sending. */
static void a_prompt_under_another_salt_delays_as_any_other_does(void **state) {
    (void)state;
    int ended_at[2];
    for (int same = 0; same < 2; same++) {
        wh_engine *engine = rig_engine(NO_WINDOW, (wh_engine_desc){.prefill_chunk = 32});
        submit(engine, 0, ask(700, same, 1));
        wh_request_desc guess = ask(3 * PAGE, 1, 1);
        guess.prompt.salt = "b";
        guess.prompt.salt_bytes = 1;
        assert_int_equal(cached(run(engine, 1, guess)), 0);
        ended_at[same] = jobs[1].ended_at;
        wh_engine_destroy(engine);
    }
    assert_int_equal(ended_at[0], ended_at[1]);
}

static void of_two_that_fit_only_alone_the_younger_makes_way_once(void **state) {
    (void)state;
    wh_engine *engine = with_pages(NO_WINDOW, 6);
    job *older = submit(engine, 0, ask(60, 1, 300)), *younger = submit(engine, 1, ask(60, 2, 300));
    drain(engine);
    assert_true(older->ended_at == 300 && younger->counts[0] == 300);
    assert_in_range(younger->ended_at, 301, 500);
    assert_int_equal(wh_engine_get_stats(engine).preemptions, 1);
    wh_engine_destroy(engine);
}

static void choices_that_fit_only_one_at_a_time_all_finish(void **state) {
    (void)state;
    wh_engine *tight = with_pages(NO_WINDOW, 4), *roomy = with_pages(NO_WINDOW, 40);
    wh_request_desc desc = ask(3 * PAGE + 1, 1, PAGE - 1);
    desc.choices = CHOICES;
    assert_memory_equal(run(tight, 0, desc)->ids, run(roomy, 1, desc)->ids, sizeof jobs->ids);
    /* Each of the later ones computes the prompt's last token again, and nothing else twice. */
    assert_int_equal(wh_engine_get_stats(tight).computed_tokens,
                     wh_engine_get_stats(roomy).computed_tokens + CHOICES - 1);
    wh_engine_destroy(tight);
    wh_engine_destroy(roomy);
}

static void many_choices_make_way_for_later_requests_and_lose_nothing(void **state) {
    (void)state;
    const wh_engine_desc short_of[] = {{.max_running = 4},
                                       {.max_running = 8, .kv_bytes = rig_bytes(0, 0, 4 * PAGE)}};
    for (size_t i = 0; i < WH_COUNT(short_of); i++) {
        wh_engine *engine = rig_engine(NO_WINDOW, short_of[i]);
        wh_request_desc desc = ask(10, 1, 50);
        desc.choices = CHOICES;
        job *alone = run(engine, 0, desc), *many = submit(engine, 1, desc);
        step(engine, 5);
        job *later[] = {submit(engine, 2, ask(10, 2, 3)), submit(engine, 3, ask(10, 3, 3))};
        drain(engine);
        assert_int_equal(later[0]->ended_at, alone->ended_at + 5 + 3);
        assert_int_equal(later[1]->ended_at, later[0]->ended_at);
        assert_in_range(wh_engine_get_stats(engine).preemptions, 1, 2);
        assert_memory_equal(many->ids, alone->ids, sizeof many->ids);
        wh_engine_destroy(engine);
    }
}

static void a_paused_request_keeps_nobody_waiting_and_loses_nothing(void **state) {
    (void)state;
    wh_engine *engine = with_pages(NO_WINDOW, 4);
    job *slow = submit(engine, 0, ask(200, 1, 50)), *other = submit(engine, 1, ask(200, 2, 50));
    step(engine, 10);
    wh_request_pause(slow->request, true);
    step(engine, 1000);
    wh_engine_stats stats = wh_engine_get_stats(engine);
    assert_true(other->ended_at == 60 && slow->counts[0] == 10);
    assert_true(stats.paused_requests == 1 && stats.cache.live_pages == 0);
    wh_request_pause(slow->request, false);
    drain(engine);
    assert_memory_equal(slow->ids, run(engine, 1, ask(200, 1, 50))->ids, sizeof slow->ids);
    wh_engine_destroy(engine);
}

static void a_release_frees_pages_and_drops_events_at_once(void **state) {
    (void)state;
    wh_engine *engine = rig_engine(NO_WINDOW, (wh_engine_desc){.max_running = 2});
    const int prompt_counts[] = {10, 500, 10}; /* answering, in prefill, and waiting */
    for (int i = 0; i < 3; i++) submit(engine, i, ask(prompt_counts[i], i, 50));
    assert_int_equal(wh_engine_step(engine), WH_OK);
    wh_engine_stats stats = wh_engine_get_stats(engine);
    assert_true(stats.running_requests == 2 && stats.waiting_requests == 1);
    assert_refused(wh_engine_step(engine), WH_INVALID, "unread");
    for (int i = 0; i < 3; i++) wh_request_release(jobs[i].request);
    assert_false(wh_engine_next_event(engine, &(wh_event){0}));
    assert_idle(engine);
    wh_engine_destroy(engine);
}

static void logits_that_are_not_numbers_fail_their_own_request_alone(void **state) {
    (void)state;
    wh_engine *engine = rig_engine(NO_WINDOW, (wh_engine_desc){.threads = 2});
    job *sound = submit(engine, 0, ask(70, 1, 20));
    for (int i = 1; i < 4; i++) {
        wh_request_desc desc = ask(70, 1, 20);
        letters[66] = ID_POISON;
        desc.choices = i;
        desc.logprobs = i == 2;
        desc.prompt_logprobs = i == 3;
        submit(engine, i, desc);
    }
    drain(engine);
    for (int i = 1; i < 4; i++) assert_true(jobs[i].status == WH_INVALID && !jobs[i].counts[0]);
    assert_memory_equal(sound->ids, run(engine, 1, ask(70, 1, 20))->ids, sizeof sound->ids);
    wh_engine_destroy(engine);
}

/* ---- Limits ---- */

static void the_pool_keeps_to_its_budget_and_holds_the_context_that_it_states(void **state) {
    (void)state;
    /* With a chunk of 10, a window of 70 needs 4 pages, and leaves the other layer 6. */
    const int contexts[RIG_KINDS] = {5 * PAGE, 6 * PAGE, RIG_CONTEXT};
    for (rig_kind kind = 0; kind < RIG_KINDS; kind++) {
        size_t budget = rig_bytes(0, 0, 5 * PAGE + 9);
        wh_engine *engine =
            rig_engine(kind, (wh_engine_desc){.kv_bytes = budget, .prefill_chunk = 10});
        const wh_engine_info *info = wh_engine_get_info(engine);
        assert_true(info->context == contexts[kind] && info->kv_bytes == rig_bytes(0, 0, 5 * PAGE));
        assert_int_equal(run(engine, 0, ask(info->context - 9, 1, 0))->counts[0], 9);
        wh_request_desc desc = ask(info->context - 9, 1, 10);
        assert_refused(wh_engine_check(engine, &desc), WH_INVALID, "max_tokens is 10");
        wh_engine_destroy(engine);
    }
    wh_engine *engine;
    wh_engine_desc desc = {rig_model(NO_WINDOW), .kv_bytes = 100};
    assert_refused(wh_engine_create(&desc, &engine), WH_FULL, "may take 100 bytes");
    desc = (wh_engine_desc){rig_model(NO_WINDOW), .context = RIG_CONTEXT + 1};
    assert_refused(wh_engine_create(&desc, &engine), WH_INVALID, "context is 769");
}

static void a_bad_request_is_refused_by_the_name_of_its_field(void **state) {
    (void)state;
    wh_engine *engine = with_pages(NO_WINDOW, 2);
    wh_prompt good = rig_prompt(letters, 3, 1);
    const struct {
        wh_request_desc desc;
        const char *start;
    } cases[] = {
        {{{letters, 0}}, "prompt is empty"},
        {{{NULL, 1}}, "prompt is NULL"},
        {{{letters, 2 * PAGE + 1}}, "prompt has 129 tokens"},
        {{{letters, 2 * PAGE}}, "prompt fills"},
        {{{(int32_t[]){RIG_VOCABULARY}, 1}}, "prompt has token 270"},
        {{{letters, 1, NULL, 1}}, "salt"},
        {{good, .max_tokens = -1}, "max_tokens"},
        {{good, .max_tokens = INT32_MAX}, "max_tokens"},
        {{good, .choices = WH_MAX_CHOICES + 1}, "choices"},
        {{good, .sampling.top_p = 2}, "top_p"},
        {{good, .stop_ids = (int32_t[]){-1}, .stop_id_count = 1}, "stop_ids has token -1"},
        {{good, .stop_strings = (const char *[]){""}, .stop_string_count = 1}, "stop_strings"},
        {{good, .stop_strings = (const char *[]){"\xE6"}, .stop_string_count = 1}, "stop_strings"},
        {{good, .stop_string_count = WH_MAX_STOPS + 1}, "stop_string_count"},
        {{good, .top_logprobs = 1}, "top_logprobs needs"},
        {{good, .logprobs = true, .top_logprobs = WH_MAX_TOP_LOGPROBS + 1}, "top_logprobs is"},
    };
    for (size_t i = 0; i < WH_COUNT(cases); i++) {
        wh_request *request;
        assert_refused(wh_engine_submit(engine, &cases[i].desc, &request), WH_INVALID,
                       cases[i].start);
        assert_ptr_equal(strstr(wh_last_error(), cases[i].start), wh_last_error());
    }
    assert_idle(engine);
    wh_engine_destroy(engine);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(logprobs_are_the_models_own_for_the_prompt_and_the_answer),
        cmocka_unit_test(an_answer_ends_at_a_stop_id_or_a_limit),
        cmocka_unit_test(choices_share_one_prefill_and_have_their_own_streams),
        cmocka_unit_test(requests_that_arrive_together_compute_their_common_start_once),
        cmocka_unit_test(the_next_turn_reuses_the_answer_too),
        cmocka_unit_test(only_the_same_tokens_under_the_same_salt_are_reused),
        cmocka_unit_test(a_snapshot_carries_a_prompt_to_another_engine),
        cmocka_unit_test(a_long_prompt_does_not_hold_up_an_answer),
        cmocka_unit_test(a_short_prompt_passes_long_ones_which_go_on_in_turn),
        cmocka_unit_test(short_prompts_without_end_do_not_starve_a_long_one),
        cmocka_unit_test(waiting_for_a_common_start_is_short_and_holds_up_nobody),
        cmocka_unit_test(a_prompt_under_another_salt_delays_as_any_other_does),
        cmocka_unit_test(of_two_that_fit_only_alone_the_younger_makes_way_once),
        cmocka_unit_test(choices_that_fit_only_one_at_a_time_all_finish),
        cmocka_unit_test(many_choices_make_way_for_later_requests_and_lose_nothing),
        cmocka_unit_test(a_paused_request_keeps_nobody_waiting_and_loses_nothing),
        cmocka_unit_test(a_release_frees_pages_and_drops_events_at_once),
        cmocka_unit_test(logits_that_are_not_numbers_fail_their_own_request_alone),
        cmocka_unit_test(the_pool_keeps_to_its_budget_and_holds_the_context_that_it_states),
        cmocka_unit_test(a_bad_request_is_refused_by_the_name_of_its_field),
    };
    return cmocka_run_group_tests(tests, rig_open, rig_close);
}
