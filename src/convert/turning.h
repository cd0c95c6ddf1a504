/* RoPE's effect on a second moment, averaged over the distances from a query to its keys.
 *
 * A score is q . R k, where R turns the key back by its distance. The average keeps what two rotary
 * pairs have in common only as far as their angles stay together. So a fit to averaged moments
 * takes fast pairs one at a time, and lets slow ones stand in for each other. */
#ifndef WH_CONVERT_TURNING_H
#define WH_CONVERT_TURNING_H

#include "convert/matrix.h"

/* Each is [pairs][pairs]: the mean product of those functions of two pairs' angles. A zeroed struct
 * turns nothing. */
typedef struct wh_turning {
    wh_matrix cos_cos, cos_sin, sin_cos, sin_sin;
} wh_turning;

static inline bool wh_turns(const wh_turning *t) { return t->cos_cos.rows > 0; }

/* For half-split RoPE on whole heads, and distances below span. */
wh_status wh_turning_create(wh_workspace *w, const float *frequencies, int pairs, int span,
                            wh_turning *t);

/* Replaces a square m by the mean of R m R^T, or with `inverse` of R^T m R. */
void wh_turning_average(const wh_turning *t, wh_matrix m, bool inverse);

#endif
