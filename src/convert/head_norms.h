/* Takes the RMSNorm of each query or key, as in Qwen3, through a linear fit.
 *
 * The norm is treated as a division by its head's usual size. That is exact for heads that differ
 * only by a symmetry of the model. Otherwise the fit loses the differences in size between the new
 * heads, since all have one set of gains. */
#ifndef WH_CONVERT_HEAD_NORMS_H
#define WH_CONVERT_HEAD_NORMS_H

#include "convert/matrix.h"

typedef struct wh_head_norm {
    wh_matrix gain;   /* [1][dim] */
    wh_matrix moment; /* of the inputs */
    wh_matrix shares; /* [1][dim]: each dimension's mean square after the division */
    double size;      /* the heads' mean RMS before it */
} wh_head_norm;

/* Folds the division and the gains into m, which is [heads * dim][inputs]. */
wh_status wh_head_norm_absorb(wh_workspace *w, wh_head_norm *norm, wh_matrix m);

/* Sets new gains and takes them out of m, which may have other heads by now. Each dimension gets
 * back its share of the norm. */
wh_status wh_head_norm_restore(wh_workspace *w, const wh_head_norm *norm, wh_matrix m);

#endif
