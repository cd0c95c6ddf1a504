/* Falcon adds slope x the key's position to a score, before the scale. Its code holds both factors
 * and their product in bf16, which moves a score by whole units at long positions. So attention's
 * own ALiBi, which is exact, would give other logits. */
#include "model/model.h"

#include <math.h>

#include "base/sizes.h"

enum { RUN = 256 };

static void round_to_bf16(float *x, int count) {
    uint16_t rounded[RUN];
    wh_convert(rounded, WH_BF16, x, WH_F32, count);
    wh_convert(x, WH_F32, rounded, WH_BF16, count);
}

/* The most heads that are a power of two step down to 2^-8. The others fall between those. */
static float slope_of(int head, int heads) {
    int whole = 1 << ilogb(heads);
    float steps = head < whole ? (float)(head + 1) : (float)(head - whole) + 0.5F;
    float slope = exp2f(-8 * steps / (float)whole);
    round_to_bf16(&slope, 1);
    return slope;
}

static void fill_run(float slope, float divisor, int first, int count, float *biases) {
    for (int i = 0; i < count; i++) biases[i] = (float)(first + i);
    round_to_bf16(biases, count);
    for (int i = 0; i < count; i++) biases[i] *= slope;
    round_to_bf16(biases, count);
    for (int i = 0; i < count; i++) biases[i] /= divisor;
}

wh_status wh_alibi_mask(int heads, int head_dim, int keys, wh_buffer *memory, wh_mask *mask) {
    WH_TRY(wh_buffer_reserve(memory, wh_size_mul(keys, heads * sizeof(float)), "ALiBi's biases"));
    float *biases = memory->data;
    for (int head = 0; head < heads; head++, biases += keys) {
        float slope = slope_of(head, heads);
        for (int key = 0; key < keys; key += RUN)
            fill_run(slope, sqrtf((float)head_dim), key, (int)wh_min(RUN, keys - key),
                     biases + key);
    }
    *mask = (wh_mask){memory->data, WH_F32, .head_stride = keys, .query_stride = WH_BROADCAST};
    return WH_OK;
}
