/* The forward pass in stages, for a caller that keeps the residual and runs attention itself.
 * The model is loaded and has no parallel blocks. Arrays are [rows][hidden]; threads is at least 1.
 */
#ifndef WH_MODEL_STAGES_H
#define WH_MODEL_STAGES_H

#include "writehead/model.h"

/* The residual that enters the first layer. Each of the batch's texts starts at position 0, and its
 * sequences and outputs are not read. The ids must be in the vocabulary. */
wh_status wh_pass_embed(const wh_model *model, wh_pass *pass, const wh_batch *batch, int64_t rows,
                        float *residual);

/* Takes the residual from a layer's start to its end, given what its attention made. */
wh_status wh_pass_finish_layer(const wh_model *model, wh_pass *pass, int layer, float *residual,
                               float *attended, int64_t rows, int threads);

/* [outputs][hidden]: what the head read in the latest wh_model_forward. */
const float *wh_pass_head_inputs(const wh_pass *pass);

#endif
