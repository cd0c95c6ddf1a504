/* Small checkpoints with random weights. */
#ifndef WH_TESTS_RANDOM_CHECKPOINT_H
#define WH_TESTS_RANDOM_CHECKPOINT_H

#include <jansson.h>
#include <stdbool.h>

/* The tensors so far. A zeroed struct has none. */
typedef struct tensor_list {
    json_t *header;
    int floats;
    int loud_begin, loud_end; /* the floats that are multiplied by `gain` */
    float gain;
} tensor_list;

/* Adds name.weight, which is [rows][columns] or with 0 rows [columns], and perhaps name.bias. */
void add_module(tensor_list *tensors, const char *scope, const char *name, int rows, int columns,
                bool biased);

/* Makes one tensor's values larger. */
void amplify(tensor_list *tensors, const char *name, float gain);

/* Writes both into the working folder, and frees them. The first nan_count weights are NaN. */
void write_random_checkpoint(json_t *config, tensor_list *tensors, int nan_count);

#endif
