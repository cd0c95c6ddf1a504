/* Gives one layer fewer KV heads, from the statistics of its inputs. */
#ifndef WH_CONVERT_FIT_H
#define WH_CONVERT_FIT_H

#include "convert/projections.h"
#include "convert/turning.h"

/* A moment is the mean of x x^T, where x is a token's input with a 1 after it. */
typedef struct wh_layer_statistics {
    wh_matrix query_moment; /* over the tokens that attend */
    wh_matrix key_moment;   /* over those that are attended to */
    wh_matrix importances;  /* [heads][1]: the variance that each head adds to the residual */
    wh_turning turning;
} wh_layer_statistics;

/* Replaces a layer, as wh_projections_read gives it, by one with kv_heads heads, which may come in
 * another order. *exact says whether the heads of each group were the same but for a rotation. */
wh_status wh_fit_layer(wh_workspace *w, const wh_layer_statistics *statistics, int kv_heads,
                       wh_projections *p, bool *exact);

#endif
