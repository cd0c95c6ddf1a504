/* The kernels' entry points, named for the instruction set being compiled. kernels.h has their
 * contracts. */
#ifndef WH_KERNELS_ISA_H
#define WH_KERNELS_ISA_H

#include "kernels/kernels.h"
#include "simd/vec.h"

#define KERNEL_NAME(name, isa) wh_##name##_##isa
#define KERNEL_OF(name, isa) KERNEL_NAME(name, isa)
#define KERNEL(name) KERNEL_OF(name, WH_ISA)

extern const wh_kernels KERNEL(kernels);
extern const wh_logit_kernels KERNEL(logit_kernels);

void KERNEL(convert)(void *to, wh_type to_type, const void *from, wh_type from_type, size_t count);
void KERNEL(pack_columns)(const wh_packing *packing);
void KERNEL(pack_depths)(const wh_packing *packing);
void KERNEL(multiply)(const wh_product *product);
void KERNEL(round_operand)(void *to, const float *from, int count);
void KERNEL(claim)(float *c, int64_t stride, int rows, int columns);

void KERNEL(encode_weights)(const wh_input_group *group, const wh_packing *packing);
void KERNEL(decode_weights)(const wh_input_group *group, const char *panel, int output,
                            float *weights);
void KERNEL(encode_inputs)(const wh_input_group *group, const float *x, char *codes,
                           wh_factors *factors);

void KERNEL(attend)(wh_attend_job *job);
void KERNEL(fold)(const wh_head *head, float *left, const float *right);
void KERNEL(finish)(const wh_head *head, float *state, float sum, void *out, wh_type out_type);

void KERNEL(begin_band)(wh_band *band);
void KERNEL(band_tile)(wh_band *band, int start, float *sums, wh_stretch prefetch);
void KERNEL(end_band)(wh_band *band);

/* A job's keys within one segment. */
typedef struct wh_segment {
    int start;      /* the segment's fixed position */
    int begin, end; /* begin is a tile's first key */
} wh_segment;

/* One tile of a segment, and the run of rows that holds all those that see any of it. */
typedef struct wh_tile {
    int start, count; /* keys */
    int first_row, rows;
    int kv_head; /* from the job's first */
} wh_tile;

/* The panel of a tile that is not stored as one. It helps to prefetch the product's
 * scattered rows, and makes a stretch of them if it can. */
const char *KERNEL(make_panel)(const wh_attend_job *job, bool values, const wh_tile *tile,
                               wh_product *product);

/* Puts a latent tile's values, from column `first` on, in job->tile. */
void KERNEL(values_from_keys)(const wh_attend_job *job, const wh_tile *tile, int first,
                              int columns);

void KERNEL(encode_keys)(const wh_packing *packing);
void KERNEL(encode_values)(const wh_packing *packing);
/* Fills the job's queries, query_codes and factors, for coded keys. */
void KERNEL(encode_queries)(const wh_attend_job *job);
/* The factors of a coded tile's rows, with the queries' products with its anchor as offsets. */
const wh_factors *KERNEL(score_anchor)(const wh_attend_job *job, const wh_tile *tile,
                                       const char *keys);
/* Starts, or adds to, the states' values with the part of a coded latent tile's anchor. Returns
 * false, having done nothing, if that is zero. */
bool KERNEL(add_anchor)(const wh_attend_job *job, const wh_tile *tile, bool accumulate,
                        float *states);

/* Applies the softcap to scores begin to end - 1, and to the rest of their vectors. */
void KERNEL(cap)(const wh_head *head, float *scores, int begin, int end);
/* Applies ALiBi and the mask to a row's keys begin to end - 1. scores[0] is for key
 * `start`. The scores of other keys are left meaningless. */
void KERNEL(bias)(const wh_head *head, const wh_row *row, float *scores, int start, int begin,
                  int end);
/* Whether the row's mask hides all of keys begin to end - 1. */
bool KERNEL(hides)(const wh_head *head, const wh_row *row, int begin, int end);
/* Narrows each row past the whole tiles that its mask hides, and sets the job's begin and end. */
void KERNEL(find_keys)(wh_attend_job *job);

/* Turns each row's scores into weights of the operand type, in place, and sets its state's maximum
 * and sum. A key that the row does not see gets weight 0. */
void KERNEL(softmax)(const wh_attend_job *job, wh_segment s, float *states);

void KERNEL(add)(const float *x, const float *addend, int width, float *y);
void KERNEL(normalize)(const wh_norm *norm, float *x, const float *addend, float *y);
void KERNEL(activate)(wh_activation f, const float *x, const float *factor, int width, float *y);
void KERNEL(rotate)(float *x, const float *cosines, const float *sines, int pairs,
                    bool interleaved);

double KERNEL(only_multiply)(wh_type a_type, int64_t rounds, float *sink);
void KERNEL(only_read)(wh_stretch stretch, float *sink);

#endif
