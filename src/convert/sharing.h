/* Fits one key, or one value, that several heads share.
 *
 * Head h projects the input x by P_h, and is left with A_h S x: S is shared, and the square A_h
 * will be folded into the head's W_Q or W_O. The fit minimises the sum over the heads of the mean
 * of
 *
 *     e^T M_h e,   e = R P_h x - A_h R S x,
 *
 * where M_h says how much an error matters to whatever reads it, and R is RoPE's turn. It solves
 * for the A_h and for S in turn. Without RoPE that is subspace iteration, whose limit is the
 * truncated SVD of the stacked M_h^1/2 P_h C^1/2, C being the moment of x. */
#ifndef WH_CONVERT_SHARING_H
#define WH_CONVERT_SHARING_H

#include "convert/turning.h"

typedef struct wh_sharing {
    wh_workspace *workspace;
    int dim;
    wh_matrix own;     /* [heads * dim][inputs]: P */
    wh_matrix metrics; /* [heads * dim][dim]: M */
    wh_matrix moment;  /* [inputs][inputs]: C */
    wh_turning turning;

    /* Made by wh_sharing_prepare. */
    wh_matrix maps;            /* [heads * dim][dim]: each head's latest A */
    wh_matrix errors;          /* [1][heads]: its error with that */
    wh_matrix energies;        /* [heads][1]: its error if it is left with nothing */
    wh_matrix correlated;      /* [heads * dim][inputs]: P C */
    wh_matrix wide, square;    /* scratch, [dim][inputs] and [dim][dim] */
    wh_matrix cross, weighted; /* scratch, [heads * dim][dim] */
} wh_sharing;

wh_status wh_sharing_prepare(wh_sharing *s);

/* Solves for the maps of heads[count], given S as shared[dim][inputs]. *total is the sum of
 * their errors. */
wh_status wh_sharing_solve_maps(wh_sharing *s, const int *heads, int count, wh_matrix shared,
                                double *total);

/* Improves S, and the heads' maps with it, until the error stops falling. */
wh_status wh_sharing_refine(wh_sharing *s, const int *heads, int count, wh_matrix shared);

/* Without RoPE any basis of S's outputs gives the same error. These two choose one, and keep the
 * outputs' size. The first makes them uncorrelated and alike, as a ridge regression wants them. The
 * second splits each singular value evenly between S and the maps, which is best when both keys and
 * queries are rounded for a quantised cache. */
wh_status wh_sharing_whiten(wh_sharing *s, const int *heads, int count, wh_matrix shared);
wh_status wh_sharing_balance(wh_sharing *s, const int *heads, int count, wh_matrix shared);

#endif
