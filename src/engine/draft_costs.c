/* Keeps running means of noisy timings, and trusts each less as it ages. */
#include "engine/draft_costs.h"

#include <math.h>
#include <stdlib.h>

#include "base/sizes.h"

enum { PLAIN_LIFE = 64, COST_LIFE = 256 }; /* the passes after which a timing is stale */

/* From 0 if it has just been measured to 1 if it is stale. */
static double staleness(const wh_draft_costs *costs, const wh_learned_cost *cost, int life) {
    return fmin(1, (double)(costs->passes - cost->measured_at) / life);
}

/* `trust` is from 0 to 1. With all of it, a sample replaces an unknown or a stale value. */
static void learn(const wh_draft_costs *costs, wh_learned_cost *cost, int life, double sample,
                  double trust) {
    double weight = cost->measured_at ? fmax(0.25, staleness(costs, cost, life)) : 1;
    cost->value += trust * weight * (sample - cost->value);
    cost->measured_at = costs->passes;
}

/* ---- The model's passes ---- */

bool wh_costs_begin_pass(wh_draft_costs *costs, int choices, int64_t keys) {
    costs->passes++;
    int64_t slack = costs->plain_keys / 4 + 256L * choices;
    if (choices != costs->choices || llabs(keys - costs->plain_keys) > slack) {
        costs->plain_seconds = (wh_learned_cost){0};
        costs->plain_keys = keys;
    }
    costs->choices = choices;
    const wh_learned_cost *plain = &costs->plain_seconds;
    return plain->measured_at && staleness(costs, plain, PLAIN_LIFE) < 1;
}

void wh_costs_end_pass(wh_draft_costs *costs, int drafted, double seconds) {
    wh_learned_cost *plain = &costs->plain_seconds;
    if (drafted) {
        wh_costs_record(costs, WH_CHECKING, drafted, seconds - plain->value * costs->choices);
        return;
    }
    /* Other programs only ever slow a pass down. So a much longer time is not believed at once, and
     * a much shorter one is. */
    double sample = fmax(seconds / costs->choices, 1e-9);
    if (plain->measured_at) sample = fmin(sample, 1.5 * plain->value);
    if (sample < plain->value / 1.5) plain->measured_at = 0;
    learn(costs, plain, PLAIN_LIFE, sample, 1);
}

/* ---- The costs of drafting ---- */

static int class_of(int count) { return wh_size_class((int)wh_min(count, WH_MAX_DRAFT_ROWS)); }

/* Before any timing, reading the weights is taken to last as long as three rows' arithmetic. The
 * draft model's rows are taken to be cheaper, and its passes free, so that one is tried. */
static double first_guess(const wh_draft_costs *costs, wh_draft_work work) {
    static const double rows[WH_DRAFT_WORKS] = {[WH_CHECKING] = 1, [WH_DRAFT_PREFILL] = 0.25};
    return rows[work] * costs->choices / (costs->choices + 3.0);
}

void wh_costs_record(wh_draft_costs *costs, wh_draft_work work, int count, double seconds) {
    wh_learned_cost *cost = &costs->costs[class_of(costs->choices)][work][class_of(count)];
    if (!cost->measured_at) cost->value = first_guess(costs, work);
    /* A few more rows in a large pass are lost in its noise, which must not make a row look free,
     * or much dearer than a token by itself. */
    double trust = work == WH_CHECKING ? fmin(1, 2.0 * count / costs->choices) : 1;
    double most = work == WH_CHECKING ? 1.25 : 4;
    double sample = fmin(fmax(seconds / count / costs->plain_seconds.value, 0.02), most);
    learn(costs, cost, COST_LIFE, sample, trust);
}

/* Work that is not done is not timed, so a cost falls to half as it ages, until the work is tried
 * again. One that has never been timed is taken to be no higher than that of fewer pieces. */
double wh_cost_of(const wh_draft_costs *costs, wh_draft_work work, int count) {
    double cost = INFINITY;
    for (int size = class_of(count); size >= 0; size--) {
        const wh_learned_cost *c = &costs->costs[class_of(costs->choices)][work][size];
        double value = c->measured_at ? c->value : first_guess(costs, work);
        cost = fmin(cost, value * (1 - staleness(costs, c, COST_LIFE) / 2));
        if (c->measured_at) break;
    }
    return cost;
}
