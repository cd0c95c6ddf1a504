/* How requests share an engine's steps and pool, and that one's end or failure spares the rest. */
#include <string.h>

#include "base/sizes.h"
#include "engine_jobs.h"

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

/* jobs[0] to jobs[count - 1], each with a prompt of its own. */
static void submit_together(wh_engine *engine, int count, int prompt_count, int max_tokens) {
    static int32_t prompts[JOBS][RIG_CONTEXT];
    wh_request_desc descs[JOBS];
    wh_request *requests[JOBS];
    for (int i = 0; i < count; i++) {
        descs[i] = ask(1, 0, max_tokens);
        descs[i].prompt = rig_prompt(prompts[i], prompt_count, 100 + i);
        descs[i].user = memset(&jobs[i], 0, sizeof *jobs);
    }
    assert_int_equal(wh_engine_submit_together(engine, descs, count, requests), WH_OK);
}

static void prompts_submitted_together_make_way_as_one_request_does(void **state) {
    (void)state;
    const wh_engine_desc short_of[] = {{.max_running = 4}, {.kv_bytes = rig_bytes(0, 0, 4 * PAGE)}};
    for (size_t i = 0; i < WH_COUNT(short_of); i++) {
        wh_engine *engine = rig_engine(NO_WINDOW, short_of[i]);
        submit_together(engine, 12, 10, 50);
        step(engine, 5);
        assert_int_equal(wh_engine_get_stats(engine).running_requests, 4);
        assert_int_equal(run(engine, 12, ask(20, 1, 1))->ended_at, 5 + 1);
        for (int j = 0; j < 12; j++)
            assert_memory_equal(jobs[j].ids, run(engine, 12, ask(10, 100 + j, 50))->ids,
                                sizeof jobs->ids);
        wh_engine_destroy(engine);
    }
}

static void prompts_submitted_together_take_the_prefill_of_one_long_prompt(void **state) {
    (void)state;
    wh_engine *engine = rig_engine(NO_WINDOW, (wh_engine_desc){.prefill_chunk = 20});
    submit_together(engine, 15, 40, 1);
    assert_int_equal(run(engine, 15, ask(100, 1, 1))->ended_at, 100 / 10);
    wh_engine_destroy(engine);
}

static void if_one_of_several_prompts_is_refused_none_is_submitted(void **state) {
    (void)state;
    wh_engine *engine = with_pages(NO_WINDOW, 4);
    wh_request_desc descs[] = {ask(10, 1, 1), ask(10, 1, -1)};
    wh_request *requests[2];
    assert_refused(wh_engine_submit_together(engine, descs, 2, requests), WH_INVALID, "max_tokens");
    descs[1] = descs[0];
    descs[1].choices = WH_MAX_CHOICES;
    assert_refused(wh_engine_submit_together(engine, descs, 2, requests), WH_INVALID, "choices");
    assert_idle(engine);
    wh_engine_destroy(engine);
}

/* The first ends at step 150, and until then the second has no room. */
static job *submit_one_that_waits_for_room(wh_engine *engine) {
    submit(engine, 0, ask(200, 1, 150));
    job *waiting = submit(engine, 1, ask(9 * PAGE + 1, 2, 1));
    step(engine, 5);
    assert_int_equal(wh_engine_get_stats(engine).waiting_requests, 1);
    return waiting;
}

static void a_short_prompt_passes_long_ones_that_wait_for_room(void **state) {
    (void)state;
    wh_engine *engine = with_pages(NO_WINDOW, 10);
    submit_one_that_waits_for_room(engine);
    for (int i = 2; i < 15; i++) submit(engine, i, ask(9 * PAGE - i, i, 1));
    assert_int_equal(run(engine, 15, ask(10, 0, 3))->ended_at, 5 + 3);
    wh_engine_destroy(engine);
}

static void those_that_pass_a_long_prompt_do_not_delay_it(void **state) {
    (void)state;
    for (int test = 0; test < 2 * RIG_KINDS; test++) {
        wh_engine *engine = with_pages(test / 2, 10);
        if (test / 2 == ALL_WINDOWS) {
            wh_engine_destroy(engine);
            engine = with_pages(ALL_WINDOWS, 7);
        }
        job *waiting = submit_one_that_waits_for_room(engine);
        int passed = 0;
        for (int i = 2; i < JOBS; i++) {
            wh_request_desc desc = ask(test % 2 ? PAGE + 1 : 10, 0, 40); /* with a common page */
            job *j = submit(engine, i, desc);
            step(engine, 20);
            passed += j->counts[0] > 0 && !jobs[0].ended_at;
        }
        drain(engine);
        assert_true(passed >= 5 && jobs[0].ended_at == 150);
        assert_int_equal(waiting->ended_at, 150 + 3);
        for (int i = 3; i < JOBS; i++)
            assert_memory_equal(jobs[i].ids, jobs[2].ids, sizeof jobs->ids);
        wh_engine_destroy(engine);
    }
}

static void a_long_prompt_starts_once_only_those_that_passed_it_are_in_its_way(void **state) {
    (void)state;
    wh_engine *engine = with_pages(NO_WINDOW, 12);
    submit(engine, 0, ask(10, 1, 170));
    submit(engine, 1, ask(200, 2, 20));
    job *waiting = submit(engine, 2, ask(9 * PAGE + 1, 3, 1));
    job *passing = submit(engine, 3, ask(20, 4, 100));
    step(engine, 20);
    assert_true(jobs[1].ended_at == 20 && passing->counts[0] == 20);
    drain(engine);
    assert_int_equal(waiting->ended_at, 20 + 3);
    assert_int_equal(wh_engine_get_stats(engine).preemptions, 1);
    wh_engine_destroy(engine);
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

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_long_prompt_does_not_hold_up_an_answer),
        cmocka_unit_test(a_short_prompt_passes_long_ones_which_go_on_in_turn),
        cmocka_unit_test(short_prompts_without_end_do_not_starve_a_long_one),
        cmocka_unit_test(waiting_for_a_common_start_is_short_and_holds_up_nobody),
        cmocka_unit_test(a_prompt_under_another_salt_delays_as_any_other_does),
        cmocka_unit_test(of_two_that_fit_only_alone_the_younger_makes_way_once),
        cmocka_unit_test(choices_that_fit_only_one_at_a_time_all_finish),
        cmocka_unit_test(many_choices_make_way_for_later_requests_and_lose_nothing),
        cmocka_unit_test(prompts_submitted_together_make_way_as_one_request_does),
        cmocka_unit_test(prompts_submitted_together_take_the_prefill_of_one_long_prompt),
        cmocka_unit_test(if_one_of_several_prompts_is_refused_none_is_submitted),
        cmocka_unit_test(a_short_prompt_passes_long_ones_that_wait_for_room),
        cmocka_unit_test(those_that_pass_a_long_prompt_do_not_delay_it),
        cmocka_unit_test(a_long_prompt_starts_once_only_those_that_passed_it_are_in_its_way),
        cmocka_unit_test(a_paused_request_keeps_nobody_waiting_and_loses_nothing),
        cmocka_unit_test(a_release_frees_pages_and_drops_events_at_once),
        cmocka_unit_test(logits_that_are_not_numbers_fail_their_own_request_alone),
    };
    return cmocka_run_group_tests(tests, rig_open, rig_close);
}
