/* Writes config.json and model.safetensors. */
#include "random_checkpoint.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "scratch_folder.h"

void add_module(tensor_list *tensors, const char *scope, const char *name, int rows, int columns,
                bool biased) {
    if (!tensors->header) tensors->header = json_object();
    for (int bias = 0; bias <= biased; bias++) {
        bool matrix = rows && !bias;
        int start = tensors->floats;
        tensors->floats += matrix ? rows * columns : columns;
        json_t *shape = matrix ? json_pack("[ii]", rows, columns) : json_pack("[i]", columns);
        char key[64];
        snprintf(key, sizeof key, "%s%s.%s", scope, name, bias ? "bias" : "weight");
        json_object_set_new(tensors->header, key,
                            json_pack("{ss so s[ii]}", "dtype", "F32", "shape", shape,
                                      "data_offsets", 4 * start, 4 * tensors->floats));
    }
}

void amplify(tensor_list *tensors, const char *name, float gain) {
    int begin, end;
    json_t *tensor = json_object_get(tensors->header, name);
    assert_int_equal(json_unpack(tensor, "{s[ii]}", "data_offsets", &begin, &end), 0);
    tensors->loud_begin = begin / 4;
    tensors->loud_end = end / 4;
    tensors->gain = gain;
}

void write_random_checkpoint(json_t *config, tensor_list *tensors, int nan_count) {
    assert_int_equal(json_dump_file(config, "config.json", 0), 0);
    json_decref(config);
    char *header = json_dumps(tensors->header, 0);
    json_decref(tensors->header);

    FILE *file = fopen("model.safetensors", "wb");
    assert_non_null(file);
    fwrite(&(uint64_t){strlen(header)}, 8, 1, file);
    fputs(header, file);
    free(header);
    unsigned short seed[3] = {1, 2, 3};
    for (int i = 0; i < tensors->floats; i++) {
        float gain = i >= tensors->loud_begin && i < tensors->loud_end ? tensors->gain : 1;
        fwrite(&(float){i < nan_count ? NAN : gain * ((float)erand48(seed) - 0.5F)}, 4, 1, file);
    }
    assert_int_equal(fclose(file), 0);
}
