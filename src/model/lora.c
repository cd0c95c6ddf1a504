/* Adds a low-rank term to any part of a matrix as that part is read. */
#include "model/adapter.h"

#include <string.h>

enum { BLOCK = 32 }; /* sums that stay in registers */

/* Adds the term to `width` elements of a row, which are at most BLOCK. */
static inline void add_block(const wh_lora *lora, int64_t row, int64_t column, int width,
                             float *merged) {
    float sums[BLOCK] = {0};
    for (int k = 0; k < lora->rank; k++) {
        float left = lora->left[k * lora->left_stride + row];
        const float *right = lora->right + k * lora->columns + column;
        for (int j = 0; j < width; j++) sums[j] += left * right[j];
    }
    for (int j = 0; j < width; j++) merged[j] += lora->scale * sums[j];
}

void wh_lora_merge(const wh_lora *lora, const wh_weight_reader *reader, int64_t first,
                   int64_t count, float *merged) {
    if (lora->base)
        wh_read_floats(reader, (const char *)lora->base + first * wh_type_bytes(lora->base_type),
                       lora->base_type, count, merged);
    else memset(merged, 0, count * sizeof *merged);
    int64_t row = first / lora->columns, column = first % lora->columns;
    for (int64_t done = 0; done < count; row++, column = 0) {
        int64_t end = wh_min(lora->columns, column + count - done);
        for (; column + BLOCK <= end; column += BLOCK, done += BLOCK)
            add_block(lora, row, column, BLOCK, merged + done);
        add_block(lora, row, column, (int)(end - column), merged + done);
        done += end - column;
    }
}
