/* Which choices hold pages, and how many tokens each is fed in a step. */
#ifndef WH_ENGINE_SCHEDULE_H
#define WH_ENGINE_SCHEDULE_H

#include "engine/state.h"

/* How many choices an allowance may run while others wait. */
int wh_schedule_limit(const wh_engine *engine);

/* Puts a choice that is in no list into the waiting one, at the place that its age gives it. */
void wh_schedule_wait(wh_choice *choice);

/* The same, unless there is room for it to run on a fork of its running sibling. */
void wh_schedule_fork(wh_choice *choice, const wh_choice *sibling);

/* Takes a choice out of its list, if it is in one, and gives its pages back. */
void wh_schedule_withdraw(wh_choice *choice);

/* Starts the waiting choices for which there is room, and sets `feed` of every running one. The
 * oldest always gets a token. */
void wh_schedule_step(wh_engine *engine);

/* Makes a running choice wait: the youngest surplus one, or else the youngest. */
void wh_schedule_preempt(wh_engine *engine);

/* Records that a choice's sequence has been fed. */
void wh_schedule_advance(wh_choice *choice);

#endif
