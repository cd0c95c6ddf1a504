/* One layer's attention weights as matrices of doubles, from a checkpoint and back. */
#ifndef WH_CONVERT_PROJECTIONS_H
#define WH_CONVERT_PROJECTIONS_H

#include "convert/matrix.h"
#include "model/tensors.h"

/* A projection is [outputs][inputs + 1]. Its last column is the bias, or zeros. */
typedef struct wh_projections {
    int heads, kv_heads, dim;
    wh_matrix q, k, v, o;
    wh_matrix q_gain, k_gain; /* [1][dim]: the weights of the heads' norms; empty without them */
} wh_projections;

/* Reads one module of a checkpoint. */
wh_status wh_projection_read(wh_workspace *w, const wh_weight_reader *reader,
                             const wh_module *module, wh_matrix *m);

/* Reads a layer as MHA: each query head gets its own copy of its key and value. */
wh_status wh_projections_read(wh_workspace *w, const wh_weight_reader *reader,
                              const wh_model_config *c, const wh_attention_tensors *from,
                              wh_projections *p);

/* Gives each run of neighbouring heads of such a layer the mean of their keys and values. */
void wh_projections_pool(wh_projections *p, int kv_heads);

/* A layer that runs them, with the settings of layer `index`. It lasts as long as the workspace. */
wh_status wh_projections_pack(wh_workspace *w, const wh_model_config *c, int index, wh_type type,
                              const wh_projections *p, wh_layer **layer);

/* A dense f32 copy in the workspace. */
wh_status wh_matrix_to_floats(wh_workspace *w, wh_matrix m, const float **floats);

static inline wh_matrix wh_weight_of(wh_matrix m) { return wh_columns_of(m, 0, m.columns - 1); }
static inline wh_matrix wh_bias_of(wh_matrix m) { return wh_columns_of(m, m.columns - 1, 1); }

#endif
