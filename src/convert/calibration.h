/* Converts a model layer by layer, on text that runs through the original and through the layers
 * that have been converted so far. */
#ifndef WH_CONVERT_CALIBRATION_H
#define WH_CONVERT_CALIBRATION_H

#include "convert/corpus.h"
#include "convert/projections.h"

typedef struct wh_calibration wh_calibration;

/* Refuses a count of tokens that could not be held in memory beside a layer's matrices. */
wh_status wh_calibration_check_fit(const wh_model *model, int64_t tokens);

/* The loaded model and the corpus must outlive the calibration. */
wh_status wh_calibration_create(const wh_model *model, const wh_corpus *corpus, int threads,
                                wh_calibration **calibration);
void wh_calibration_destroy(wh_calibration *calibration);

/* Replaces the next layer, as wh_projections_read gives it, by one with kv_heads heads. */
wh_status wh_calibration_convert_layer(wh_calibration *c, wh_workspace *w, int kv_heads,
                                       wh_projections *p);

#endif
