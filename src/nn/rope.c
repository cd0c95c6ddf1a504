/* Rotary position embedding, for a layer or for the caller's own tensors. Frequencies and angles
 * are rounded to f32 where the models' training code rounds
 * them, so that far positions get the angles that the weights learned. */

#include <math.h>
#include <string.h>

#include "base/parallel.h"
#include "formats/tensor.h"
#include "nn/layer.h"

wh_status wh_rotary_of(const wh_rope *rope, int head_dim, wh_rotary *rotary) {
    WH_TRY(wh_check_range("rope.style", rope->style, WH_ROPE_NONE, WH_ROPE_INTERLEAVED));
    *rotary = (wh_rotary){.style = rope->style, .gain = 1};
    if (rope->style == WH_ROPE_NONE) {
        if (!rope->dims && rope->theta == 0 && !rope->frequencies) return WH_OK;
        return WH_FAIL(WH_INVALID, "rope has settings but no style; set rope.style");
    }
    int dims = rope->dims ? rope->dims : head_dim;
    if (dims < 2 || dims > head_dim || dims % 2)
        return WH_FAIL(WH_INVALID,
                       "RoPE rotates %d of %d dimensions; it needs an even number of them", dims,
                       head_dim);
    float theta = rope->theta != 0 ? rope->theta : 10000;
    if (!(theta > 0 && isfinite(theta)))
        return WH_FAIL(WH_INVALID, "rope.theta must be positive and finite");
    rotary->pairs = dims / 2;
    for (int i = 0; i < rotary->pairs; i++) {
        float frequency = rope->frequencies ? rope->frequencies[i]
                                            : 1 / powf(theta, (float)(2 * i) / (float)dims);
        if (!isfinite(frequency)) return WH_FAIL(WH_INVALID, "RoPE frequency %d is not finite", i);
        rotary->frequencies[i] = frequency;
    }
    return WH_OK;
}

bool wh_rotary_equal(const wh_rotary *a, const wh_rotary *b) {
    return a->style == b->style && a->pairs == b->pairs && a->gain == b->gain &&
           memcmp(a->frequencies, b->frequencies, a->pairs * sizeof(float)) == 0;
}

void wh_rotary_angles(const wh_rotary *rotary, int position, float *angles) {
    enum { EXACT_POSITIONS = 1 << 24 }; /* past this, f32 would give neighbours one angle */
    for (int i = 0; i < rotary->pairs; i++) {
        double angle = (double)position * rotary->frequencies[i];
        if (position > -EXACT_POSITIONS && position < EXACT_POSITIONS) angle = (float)angle;
        angles[i] = (float)cos(angle) * rotary->gain;
        angles[rotary->pairs + i] = (float)sin(angle) * rotary->gain;
    }
}

/* ---- The caller's tensors ---- */

enum { TASKS_PER_THREAD = 4, MIN_TASK_ELEMENTS = 16384 };

typedef struct rope_call {
    const wh_kernels *kernels;
    const wh_rope_desc *desc;
    wh_rotary rotary;
    wh_rope_tables tables; /* with its defaults filled in */
    wh_counts counts;
    int batch;
    int64_t tokens, tasks;
    wh_view x, out;
} rope_call;

static wh_status check_positions(const rope_call *t) {
    const int32_t *positions = t->desc->positions;
    for (int64_t i = 0; i < (positions ? t->tokens : t->batch); i++) {
        int position = positions ? positions[i] : (int)wh_max(wh_count(t->counts, (int)i) - 1, 0);
        if (position < 0 || position >= t->tables.positions)
            return WH_FAIL(WH_INVALID, "position %d is outside the tables, which have %d rows",
                           position, t->tables.positions);
    }
    return WH_OK;
}

static wh_status resolve_tables(rope_call *t) {
    wh_rope_tables *tables = &t->tables;
    if (!tables->cosines && !tables->sines) return WH_OK;
    WH_REQUIRE(tables->cosines);
    WH_REQUIRE(tables->sines);
    if (t->desc->rope.theta != 0 || t->desc->rope.frequencies)
        return WH_FAIL(WH_INVALID, "give either tables, or rope.theta or rope.frequencies");
    if (!tables->stride) tables->stride = t->rotary.pairs;
    WH_TRY(wh_check_range("tables.stride", tables->stride, t->rotary.pairs, WH_MAX_TOKENS));
    WH_TRY(wh_resolve_type("tables.type", tables->type, WH_F32, &tables->type));
    return check_positions(t);
}

static wh_status check(rope_call *t, const wh_tensor *x, const wh_tensor *out) {
    const wh_rope_desc *desc = t->desc;
    WH_TRY(wh_get_kernels(&t->kernels));
    WH_TRY(wh_check_range("heads", desc->heads, 1, WH_MAX_HEADS));
    WH_TRY(wh_check_range("head_dim", desc->head_dim, 1, WH_MAX_DIM));
    WH_TRY(wh_check_range("rope.style", desc->rope.style, WH_ROPE_HALF, WH_ROPE_INTERLEAVED));
    WH_TRY(wh_rotary_of(&desc->rope, desc->head_dim, &t->rotary));
    WH_TRY(wh_resolve_batch(desc->batch, desc->token_counts, &t->batch));
    WH_TRY(wh_check_counts("tokens", t->counts, t->batch, &t->tokens));
    WH_TRY(wh_view_of("x", x, t->tokens, desc->heads, desc->head_dim, &t->x));
    WH_TRY(wh_output_view_of("out", out, t->tokens, desc->heads, desc->head_dim, &t->out));

    return resolve_tables(t);
}

static void find_angles(const rope_call *t, int position, float *angles) {
    const wh_rope_tables *tables = &t->tables;
    if (!tables->cosines) {
        wh_rotary_angles(&t->rotary, position, angles);
        return;
    }
    int pairs = t->rotary.pairs;
    int64_t at = (int64_t)position * tables->stride * wh_type_bytes(tables->type);
    t->kernels->convert(angles, WH_F32, (const char *)tables->cosines + at, tables->type, pairs);
    t->kernels->convert(angles + pairs, WH_F32, (const char *)tables->sines + at, tables->type,
                        pairs);
}

static void rotate_token(const rope_call *t, int sequence, int64_t earlier, int token) {
    const wh_rope_desc *desc = t->desc;
    _Alignas(WH_LINE) float angles[WH_MAX_DIM], row[WH_MAX_DIM];
    find_angles(t, desc->positions ? desc->positions[earlier + token] : token, angles);
    for (int head = 0; head < desc->heads; head++) {
        t->kernels->convert(row, WH_F32, wh_view_row(&t->x, sequence, earlier, token, head),
                            t->x.type, desc->head_dim);
        wh_rotate(t->kernels, &t->rotary, angles, row);
        t->kernels->convert(wh_view_row(&t->out, sequence, earlier, token, head), t->out.type, row,
                            WH_F32, desc->head_dim);
    }
}

/* An equal share of the batch's tokens, whichever sequences they are in. */
static void rotate_share(void *context, int64_t index, int worker) {
    (void)worker;
    const rope_call *t = context;
    int64_t begin = t->tokens * index / t->tasks, end = t->tokens * (index + 1) / t->tasks;
    int64_t earlier = 0;
    for (int b = 0; earlier < end; earlier += wh_count(t->counts, b++)) {
        int64_t last = wh_min(end - earlier, wh_count(t->counts, b));
        for (int64_t token = wh_max(begin - earlier, 0); token < last; token++)
            rotate_token(t, b, earlier, (int)token);
    }
}

wh_status wh_rope_apply(const wh_rope_desc *desc, const wh_tensor *x, const wh_tensor *out) {
    WH_REQUIRE(desc);
    rope_call t = {
        .desc = desc, .tables = desc->tables, .counts = {desc->tokens, desc->token_counts}};
    int threads;
    WH_TRY(wh_resolve_threads(desc->threads, &threads));
    WH_TRY(check(&t, x, out));
    int64_t least_tokens = wh_ceil_div(MIN_TASK_ELEMENTS, desc->heads * desc->head_dim);
    t.tasks = wh_min(wh_ceil_div(t.tokens, least_tokens), TASKS_PER_THREAD * threads);
    wh_parallel_for(threads, t.tasks, rotate_share, &t);
    return WH_OK;
}
