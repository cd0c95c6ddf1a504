/* How requests share an engine's steps and pool, and that one's end or failure spares the rest. */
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
        cmocka_unit_test(a_paused_request_keeps_nobody_waiting_and_loses_nothing),
        cmocka_unit_test(a_release_frees_pages_and_drops_events_at_once),
        cmocka_unit_test(logits_that_are_not_numbers_fail_their_own_request_alone),
    };
    return cmocka_run_group_tests(tests, rig_open, rig_close);
}
