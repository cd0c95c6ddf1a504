/* Groups a layer's heads, fits each group's key and value, and folds the rest into W_Q and W_O. */
#include "convert/fit.h"

#include <math.h>

/* A smaller part of the heads' energy is what rounding to 16 bits loses. */
static const double NEGLIGIBLE = 1e-4;

enum { KEYS, VALUES, SIDES };

typedef struct fitting {
    wh_workspace *workspace;
    const wh_layer_statistics *statistics;
    const wh_projections *old;
    int groups, members;
    wh_sharing sides[SIDES];
    wh_matrix costs;         /* as for wh_group_heads */
    int *order;              /* [heads]: the old head at each new place */
    wh_matrix shared[SIDES]; /* [groups * dim][inputs] */
} fitting;

/* ---- What an error costs ---- */

/* An error in a key matters as far as the head's queries read it, and as the head itself does. */
static wh_status weigh_keys(const fitting *f, wh_matrix metrics) {
    wh_workspace *w = f->workspace;
    const wh_projections *p = f->old;
    wh_matrix importances = f->statistics->importances, correlated;
    WH_TRY(wh_matrix_create(w, p->q.rows, p->q.columns, &correlated));
    wh_multiply(w, correlated, p->q, f->statistics->query_moment, 0);
    double mean = 1e-100;
    for (int h = 0; h < p->heads; h++) mean += importances.data[h] / p->heads;
    for (int h = 0; h < p->heads; h++) {
        wh_matrix metric = wh_head_of(metrics, h, p->dim), q = wh_head_of(p->q, h, p->dim);
        wh_multiply(w, metric, wh_head_of(correlated, h, p->dim), wh_transposed(q), 0);
        /* A head that the text left idle still counts a little. */
        wh_matrix_scale(metric, importances.data[h] / mean + 0.01);
    }
    return WH_OK;
}

/* An error in a value matters as far as W_O passes it on. */
static void weigh_values(const fitting *f, wh_matrix metrics) {
    const wh_projections *p = f->old;
    for (int h = 0; h < p->heads; h++) {
        wh_matrix o = wh_columns_of(p->o, h * p->dim, p->dim);
        wh_multiply(f->workspace, wh_head_of(metrics, h, p->dim), wh_transposed(o), o, 0);
    }
}

/* Without RoPE the softmax cancels whatever all keys have in common, so only their covariance
 * counts. The moment's last row is the mean. */
static wh_status center(wh_workspace *w, wh_matrix moment, wh_matrix *covariance) {
    WH_TRY(wh_matrix_create(w, moment.rows, moment.columns, covariance));
    wh_matrix_copy(*covariance, moment);
    wh_matrix mean = wh_rows_of(moment, moment.rows - 1, 1);
    for (int i = 0; i < moment.rows; i++)
        wh_matrix_add(wh_rows_of(*covariance, i, 1), -mean.data[i] / mean.data[moment.rows - 1],
                      mean);
    return WH_OK;
}

static wh_status prepare_sides(fitting *f) {
    wh_workspace *w = f->workspace;
    const wh_projections *p = f->old;
    wh_sharing *keys = &f->sides[KEYS], *values = &f->sides[VALUES];
    wh_matrix moment = f->statistics->key_moment;
    *keys = (wh_sharing){w, p->dim, p->k, .moment = moment, .rope = f->statistics->rope};
    *values = (wh_sharing){w, p->dim, p->v, .moment = moment};
    if (!wh_has_rope(&keys->rope)) WH_TRY(center(w, moment, &keys->moment));
    WH_TRY(wh_matrix_create(w, p->heads * p->dim, p->dim, &keys->metrics));
    WH_TRY(wh_matrix_create(w, p->heads * p->dim, p->dim, &values->metrics));
    WH_TRY(weigh_keys(f, keys->metrics));
    weigh_values(f, values->metrics);
    WH_TRY(wh_sharing_prepare(keys));
    return wh_sharing_prepare(values);
}

/* ---- Groups ---- */

/* Each side's errors are divided by their sum, so that keys and values weigh the same. NEGLIGIBLE
 * keeps a side whose errors are only rounding from weighing at all. */
static wh_status add_costs(fitting *f, wh_sharing *side) {
    int heads = f->old->heads;
    wh_matrix errors;
    WH_TRY(wh_matrix_create(f->workspace, heads, heads, &errors));
    double sum = 1e-100;
    for (int h = 0; h < heads; h++) {
        double total;
        WH_TRY(wh_sharing_solve_maps(side, f->order, heads, wh_head_of(side->own, h, side->dim),
                                     &total));
        wh_matrix_copy(wh_rows_of(errors, h, 1), side->errors);
        sum += total + NEGLIGIBLE * side->energies.data[h];
    }
    wh_matrix_add(f->costs, 1 / sum, errors);
    return WH_OK;
}

static wh_status choose_groups(fitting *f) {
    int heads = f->old->heads;
    f->order = wh_arena_take(&f->workspace->arena, heads * sizeof *f->order, "the groups");
    if (!f->order) return WH_NO_MEMORY;
    for (int h = 0; h < heads; h++) f->order[h] = h;
    WH_TRY(wh_matrix_create(f->workspace, heads, heads, &f->costs));
    for (int side = 0; side < SIDES; side++) WH_TRY(add_costs(f, &f->sides[side]));
    wh_group_heads(f->costs, f->members, f->order);
    return WH_OK;
}

static double energy_of_weights(const wh_sharing *s, int head) {
    wh_matrix weights = wh_weight_of(wh_head_of(s->own, head, s->dim));
    return wh_matrix_dot(weights, weights);
}

/* Of heads[count], the one whose key and value cost the others least. A fit keeps the size of its
 * start, so dead heads are passed over: zero would stay zero, and tiny weights need huge maps. */
static int central_head(const fitting *f, const wh_sharing *s, const int *heads, int count) {
    int best = heads[0];
    double mean = 0, least = INFINITY;
    for (int i = 0; i < count; i++) mean += energy_of_weights(s, heads[i]) / count;
    for (int i = 0; i < count; i++) {
        double cost = 0;
        for (int j = 0; j < count; j++) cost += wh_matrix_row(f->costs, heads[i])[heads[j]];
        if (cost >= least || energy_of_weights(s, heads[i]) < NEGLIGIBLE * mean) continue;
        least = cost;
        best = heads[i];
    }
    return best;
}

/* Starts each group from its most central head. Clears *exact unless that is all it needs. */
static wh_status start_side(fitting *f, int side, bool *exact) {
    wh_sharing *s = &f->sides[side];
    WH_TRY(wh_matrix_create(f->workspace, f->groups * s->dim, s->own.columns, &f->shared[side]));
    for (int g = 0; g < f->groups; g++) {
        const int *heads = f->order + g * f->members;
        wh_matrix shared = wh_head_of(f->shared[side], g, s->dim);
        int central = central_head(f, s, heads, f->members);
        wh_matrix_copy(shared, wh_head_of(s->own, central, s->dim));
        double error, energy = 0;
        WH_TRY(wh_sharing_solve_maps(s, heads, f->members, shared, &error));
        for (int i = 0; i < f->members; i++) energy += s->energies.data[heads[i]];
        if (!(error <= NEGLIGIBLE * energy)) *exact = false;
    }
    return WH_OK;
}

static wh_status refine_group(fitting *f, int group) {
    const int *heads = f->order + group * f->members;
    wh_sharing *keys = &f->sides[KEYS], *values = &f->sides[VALUES];
    wh_matrix key = wh_head_of(f->shared[KEYS], group, keys->dim);
    wh_matrix value = wh_head_of(f->shared[VALUES], group, values->dim);
    WH_TRY(wh_sharing_refine(keys, heads, f->members, key));
    WH_TRY(wh_sharing_refine(values, heads, f->members, value));
    if (!wh_has_rope(&keys->rope)) WH_TRY(wh_sharing_balance(keys, heads, f->members, key));
    return wh_sharing_whiten(values, heads, f->members, value);
}

/* ---- The new layer ---- */

/* q . (A k) = (A^T q) . k, and W_O (A v) = (W_O A) v. */
static wh_status fold(const fitting *f, wh_projections *made) {
    wh_workspace *w = f->workspace;
    const wh_projections *p = f->old;
    int dim = p->dim;
    WH_TRY(wh_matrix_create(w, p->q.rows, p->q.columns, &made->q));
    WH_TRY(wh_matrix_create(w, p->o.rows, p->o.columns, &made->o));
    wh_matrix_copy(wh_bias_of(made->o), wh_bias_of(p->o));
    for (int place = 0; place < p->heads; place++) {
        int h = f->order[place];
        wh_multiply(w, wh_head_of(made->q, place, dim),
                    wh_transposed(wh_head_of(f->sides[KEYS].maps, h, dim)),
                    wh_head_of(p->q, h, dim), 0);
        wh_multiply(w, wh_columns_of(made->o, place * dim, dim), wh_columns_of(p->o, h * dim, dim),
                    wh_head_of(f->sides[VALUES].maps, h, dim), 0);
    }
    made->k = f->shared[KEYS];
    made->v = f->shared[VALUES];
    made->kv_heads = f->groups;
    return WH_OK;
}

static wh_status fit_linear(wh_workspace *w, const wh_layer_statistics *statistics, int kv_heads,
                            wh_projections *p, bool *exact) {
    wh_projections old = *p;
    fitting f = {w, statistics, &old, kv_heads, p->heads / kv_heads};
    WH_TRY(prepare_sides(&f));
    WH_TRY(choose_groups(&f));
    *exact = true;
    for (int side = 0; side < SIDES; side++) WH_TRY(start_side(&f, side, exact));
    for (int g = 0; !*exact && g < f.groups; g++) WH_TRY(refine_group(&f, g));
    return fold(&f, p);
}

wh_status wh_fit_layer(wh_workspace *w, const wh_layer_statistics *statistics, int kv_heads,
                       wh_projections *p, bool *exact) {
    if (!p->q_gain.data) return fit_linear(w, statistics, kv_heads, p, exact);
    wh_head_norm q_norm = {p->q_gain, statistics->query_moment};
    wh_head_norm k_norm = {p->k_gain, statistics->key_moment};
    WH_TRY(wh_head_norm_absorb(w, &q_norm, p->q));
    WH_TRY(wh_head_norm_absorb(w, &k_norm, p->k));
    WH_TRY(fit_linear(w, statistics, kv_heads, p, exact));
    WH_TRY(wh_head_norm_restore(w, &q_norm, p->q));
    return wh_head_norm_restore(w, &k_norm, p->k);
}
