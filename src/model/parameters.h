/* Counting a language model's parameters from its config. */
#ifndef WH_MODEL_PARAMETERS_H
#define WH_MODEL_PARAMETERS_H

#include "model/outline.h"

/* The elements of the matrices. Norms and biases, about a thousandth at most, are left out. */
typedef struct wh_parameters {
    double total;
    double looked_up;    /* the part in tables of which a token needs one row */
    double routed;       /* the part in routed experts */
    double routed_share; /* the fraction of those that one token goes through */
} wh_parameters;

/* config is the whole file's. WH_UNSUPPORTED if the layout of the model_type's weights is not
 * known. Defaults that it uses join the outline's. */
wh_status wh_parameters_count(const wh_config *config, wh_outline *outline,
                              wh_parameters *parameters);

/* The parameters that a batch of tokens is multiplied with, if each chooses experts at random. */
double wh_parameters_active(const wh_parameters *parameters, int tokens);

#endif
