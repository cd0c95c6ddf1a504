/* Replaces the timings by which an engine decides to draft, so that tests do not depend on them. */
#include "engine/draft_costs.h"
#include "engine_rig.h"

rig_costs rig_machine = {RIG_CHEAP, RIG_CHEAP};

void real_end_pass(wh_draft_costs *, int, double) __asm__("__real_wh_costs_end_pass");
void rig_end_pass(wh_draft_costs *, int, double) __asm__("__wrap_wh_costs_end_pass");
void real_record(wh_draft_costs *, wh_draft_work, int, double) __asm__("__real_wh_costs_record");
void rig_record(wh_draft_costs *, wh_draft_work, int, double) __asm__("__wrap_wh_costs_record");

void rig_end_pass(wh_draft_costs *costs, int drafted, double seconds) {
    (void)seconds;
    real_end_pass(costs, drafted, 1 + rig_machine.row * (costs->choices + drafted - 1));
}

void rig_record(wh_draft_costs *costs, wh_draft_work work, int count, double seconds) {
    (void)seconds;
    real_record(costs, work, count, rig_machine.draft_pass * (1 + rig_machine.row * (count - 1)));
}
