/* RoPE's frequencies and angles. Both are rounded to f32 where the models' training code rounds
 * them, so that long positions turn as the weights learned them. */
#include "nn/rope.h"

#include <math.h>
#include <string.h>

#include "base/error.h"

wh_status wh_rotation_of(const wh_rope *rope, int head_dim, wh_rotation *rotation) {
    WH_TRY(wh_check_range("rope.style", rope->style, WH_ROPE_NONE, WH_ROPE_INTERLEAVED));
    *rotation = (wh_rotation){.style = rope->style, .gain = 1};
    if (rope->style == WH_ROPE_NONE) {
        if (!rope->dims && rope->theta == 0 && !rope->frequencies) return WH_OK;
        return WH_FAIL(WH_INVALID, "rope has settings but no style; set rope.style");
    }
    int dims = rope->dims ? rope->dims : head_dim;
    if (dims < 2 || dims > head_dim || dims % 2)
        return WH_FAIL(WH_INVALID,
                       "RoPE turns %d of %d dimensions; it needs an even number of them", dims,
                       head_dim);
    float theta = rope->theta != 0 ? rope->theta : 10000;
    if (!(theta > 0 && isfinite(theta)))
        return WH_FAIL(WH_INVALID, "rope.theta must be positive and finite");
    rotation->pairs = dims / 2;
    for (int i = 0; i < rotation->pairs; i++) {
        float frequency = rope->frequencies ? rope->frequencies[i]
                                            : 1 / powf(theta, (float)(2 * i) / (float)dims);
        if (!isfinite(frequency)) return WH_FAIL(WH_INVALID, "RoPE frequency %d is not finite", i);
        rotation->frequencies[i] = frequency;
    }
    return WH_OK;
}

bool wh_rotation_equal(const wh_rotation *a, const wh_rotation *b) {
    return a->style == b->style && a->pairs == b->pairs && a->gain == b->gain &&
           memcmp(a->frequencies, b->frequencies, a->pairs * sizeof(float)) == 0;
}

void wh_rotation_angles(const wh_rotation *rotation, int position, float *angles) {
    enum { EXACT_POSITIONS = 1 << 24 }; /* past this, f32 would give neighbours one angle */
    for (int i = 0; i < rotation->pairs; i++) {
        double angle = (double)position * rotation->frequencies[i];
        if (position > -EXACT_POSITIONS && position < EXACT_POSITIONS) angle = (float)angle;
        angles[i] = (float)cos(angle) * rotation->gain;
        angles[rotation->pairs + i] = (float)sin(angle) * rotation->gain;
    }
}
