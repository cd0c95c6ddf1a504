/* Cuts a ranking in two stages. Vector passes over the whole row narrow down the range of logits in
 * which the cut lies, and quickselect then finds it among that range's few tokens. */
#include "engine/ranking.h"

#include <math.h>
#include <stdlib.h>

#include "base/sizes.h"
#include "engine/random.h"

/* Where to cut: at a count, or else at a weight. */
typedef struct goal {
    int count;
    double weight;
} goal;

static bool reaches(wh_tally kept, goal g) {
    return g.count ? kept.count >= g.count : kept.count > 0 && kept.weight >= g.weight;
}

/* The logits above `low` and not above `high`. */
typedef struct logit_range {
    float low, high;
    wh_tally before, through; /* the tokens above the range, and those with its own */
} logit_range;

static logit_range find_range(const wh_ranking *r, goal g) {
    enum { MOST_PASSES = 24 };           /* equal logits cannot be told apart here */
    int few = 32 + r->vocabulary / 2048; /* they cost about as much as another pass */
    logit_range b = {-INFINITY, r->highest, .through = r->all};
    float stride = 1;
    for (int pass = 0; pass < MOST_PASSES && b.through.count - b.before.count > few; pass++) {
        float middle = b.low == -INFINITY ? b.high - (stride *= 2) : b.low / 2 + b.high / 2;
        wh_tally above = r->kernels->tally(r->logits, r->weights, r->vocabulary, middle);
        if (reaches(above, g)) b.low = middle, b.through = above;
        else b.high = middle, b.before = above;
    }
    return b;
}

static int gather(const wh_ranking *r, float low, float high) {
    int count = r->kernels->gather(r->logits, r->vocabulary, low, high, r->ids);
    for (int i = 0; i < count; i++) {
        int32_t id = r->ids[i];
        r->candidates[i] = (wh_candidate){r->logits[id], r->weights ? r->weights[id] : 0, id};
    }
    return count;
}

static bool outranks(wh_candidate a, wh_candidate b) {
    return (a.logit > b.logit) | ((a.logit == b.logit) & (a.id < b.id));
}

static void swap(wh_candidate *a, wh_candidate *b) {
    wh_candidate held = *a;
    *a = *b;
    *b = held;
}

/* Moves a pivot to its place in c[count], behind those that outrank it, and gives the place. */
static int partition(wh_candidate *c, int count, uint64_t *random) {
    swap(&c[wh_random_bits(random) % (uint64_t)count], &c[count - 1]);
    wh_candidate pivot = c[count - 1];
    int place = 0;
    for (int i = 0; i < count - 1; i++) { /* no branch: it would be mispredicted */
        wh_candidate next = c[i];
        swap(&c[place], &c[i]);
        place += outranks(next, pivot);
    }
    swap(&c[place], &c[count - 1]);
    return place;
}

static wh_tally extended(wh_tally kept, const wh_candidate *c, int count) {
    for (int i = 0; i < count; i++) kept.weight += c[i].weight;
    kept.count += count;
    return kept;
}

/* Extends `kept` by the fewest of c[count] that reach the goal, and moves them to c's front. */
static wh_cut select_best(wh_candidate *c, int count, wh_tally kept, goal g) {
    uint64_t random = 0;
    for (;;) {
        int place = partition(c, count, &random);
        wh_tally ahead = extended(kept, c, place);
        if (place > 0 && reaches(ahead, g)) {
            count = place;
            continue;
        }
        kept = extended(ahead, c + place, 1);
        /* Sums in another order may leave the whole range just short of the goal. */
        if (reaches(kept, g) || place == count - 1) return (wh_cut){kept, c[place].id};
        c += place + 1;
        count -= place + 1;
    }
}

static wh_cut cut(const wh_ranking *r, goal g) {
    logit_range b = find_range(r, g);
    return select_best(r->candidates, gather(r, b.low, b.high), b.before, g);
}

wh_cut wh_cut_at_count(const wh_ranking *ranking, int count) {
    return cut(ranking, (goal){.count = count});
}

wh_cut wh_cut_at_weight(const wh_ranking *ranking, double weight) {
    /* Rounding may have lifted it past all that there is. */
    return cut(ranking, (goal){.weight = fmin(weight, ranking->all.weight)});
}

int32_t wh_ranking_best(const wh_ranking *ranking) {
    gather(ranking, nextafterf(ranking->highest, -INFINITY), ranking->highest);
    return ranking->ids[0];
}

static int by_rank(const void *a, const void *b) {
    return outranks(*(const wh_candidate *)a, *(const wh_candidate *)b) ? -1 : 1;
}

int wh_ranking_list(const wh_ranking *ranking, int count) {
    goal g = {.count = (int)wh_min(count, ranking->all.count)};
    int gathered = gather(ranking, find_range(ranking, g).low, ranking->highest);
    select_best(ranking->candidates, gathered, (wh_tally){0}, g);
    qsort(ranking->candidates, g.count, sizeof *ranking->candidates, by_rank);
    return g.count;
}
