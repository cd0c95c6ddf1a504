/* What the layer's tests share: random layers, their float64 equations, and running them. */
#ifndef TESTS_CORE_LAYER_SUPPORT_H
#define TESTS_CORE_LAYER_SUPPORT_H

#include "support.h"

/* Unit-variance outputs for unit-variance inputs. Whether it is transposed, padded with NaN,
 * unaligned and biased is drawn at random. */
wh_weight random_weight(wh_type type, int outputs, int inputs);

/* Fills in desc's default sizes, and gives it weights. Of a latent, it reads only the ranks. */
wh_layer_desc with_weights(wh_layer_desc desc, wh_type type);

/* Random sizes, RoPE and weights. */
wh_layer_desc random_layer(wh_type type, bool latent);

/* [tokens][outputs]: W x + b, with W rounded to `stored`. */
double *reference_linear(wh_weight w, wh_type stored, int outputs, int inputs, const double *x,
                         int tokens);

/* Rotates the rope.dims values at x. */
void reference_rope(wh_rope rope, int position, double *x);

/* [tokens][hidden]: one whole sequence, described by step's tokens, causal, positions and a dense
 * f32 mask. MLA is computed in its expanded form, with a key and a value for every head. */
double *reference_layer(const wh_layer_desc *desc, const wh_step_desc *step, const float *x);

/* These live until clean_up_layers, which is a cmocka teardown. */
wh_layer *make_layer(const wh_layer_desc *desc);
wh_step *make_step(void);
wh_cache *make_cache(wh_cache_desc desc);
wh_sequence **make_sequences(wh_cache *cache, int count);
int clean_up_layers(void **state);
#define LAYER_TEST(test) cmocka_unit_test_teardown(test, clean_up_layers)

/* A one-layer cache for the layer, with ample room. */
wh_cache *cache_for(const wh_layer *layer, wh_type type);

float *random_floats(int64_t count);

/* Prepares a step and runs the layer, whose width is `hidden`, in cache layer 0. */
float *run_layer(const wh_layer *layer, int hidden, wh_step_desc step, const float *x);

/* What the rounding of the weights' inputs, and of the cache, may cost as a relative L2 error. */
double tolerance_of(wh_type weights, wh_type cache);

void assert_close(const float *got, const double *want, int64_t count, double tolerance);

#endif
