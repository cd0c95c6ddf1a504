/* Measures perplexity, divergence from a reference and decode speed in one reading of a text. */
#include "convert/quality.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/median.h"
#include "base/memory.h"
#include "eval/score.h"
#include "model/model.h"
#include "model/stages.h"

enum { CHUNK = 64, DECODE_STEPS = 15 };

typedef struct scoring {
    wh_judge *judge;
    const char *stage;
    const wh_model *model;
    bool is_reference;
    wh_cache *cache;
    wh_sequence *sequence;
    wh_pass *pass;
    wh_buffer logits, reference_logits; /* [CHUNK][vocabulary] */
    wh_buffer scratch;                  /* for the head */

    wh_scores sums;
    int steps;
    double step_seconds[DECODE_STEPS];
} scoring;

/* Appends ids[count] in one pass, and scores the token after each. */
static wh_status score_chunk(scoring *s, const int32_t *ids, int32_t count, double *seconds) {
    int hidden = s->model->info.hidden, threads = s->judge->threads;
    int32_t rows[CHUNK];
    for (int i = 0; i < count; i++) rows[i] = i;
    wh_batch batch = {1, &s->sequence, &count, ids, count, rows, s->logits.data, threads};
    double start = wh_seconds();
    WH_TRY(wh_model_forward(s->model, s->pass, &batch));
    *seconds = wh_seconds() - start;

    float *reference = s->judge->reference + s->sums.tokens * hidden;
    if (s->is_reference)
        memcpy(reference, wh_pass_head_inputs(s->pass), (size_t)count * hidden * sizeof(float));
    else
        wh_linear_apply(s->model->weights->head, reference, count, s->reference_logits.data,
                        s->scratch.data, threads);
    wh_predictions p = {count, s->model->info.vocabulary, ids + 1, s->logits.data,
                        s->is_reference ? NULL : s->reference_logits.data};
    wh_status status = wh_score_predictions(&p, threads, &s->sums);
    if (status != WH_OK) return WH_FAIL(status, "%s: %s", s->stage, wh_last_error());
    wh_watcher_show(s->judge->watcher, s->stage, s->sums.tokens, wh_judge_tokens(s->judge));
    return WH_OK;
}

/* The last tokens of the first window go one at a time, which changes no bit, and are timed. */
static wh_status score_window(scoring *s, const int32_t *ids, int length) {
    WH_TRY(wh_sequence_truncate(s->sequence, 0));
    int decoded = s->steps ? 0 : (int)wh_min(DECODE_STEPS, length - 1),
        prefilled = length - 1 - decoded;
    for (int done = 0; done < prefilled; done += CHUNK)
        WH_TRY(score_chunk(s, ids + done, (int)wh_min(CHUNK, prefilled - done), &(double){0}));
    for (int i = 0; i < decoded; i++)
        WH_TRY(score_chunk(s, ids + prefilled + i, 1, &s->step_seconds[s->steps++]));
    return WH_OK;
}

static wh_status prepare(scoring *s, wh_type kv_type) {
    wh_judge *judge = s->judge;
    const wh_model_info *info = &s->model->info;
    if (s->is_reference)
        judge->reference =
            wh_calloc(wh_judge_tokens(judge), info->hidden * sizeof(float), "the scores");
    if (!judge->reference) return WH_NO_MEMORY;
    int64_t longest = 0;
    for (int i = 0; i < judge->corpus->count; i++)
        longest = wh_max(longest, judge->corpus->lengths[i]);
    WH_TRY(wh_model_create_cache(s->model, kv_type, kv_type, longest, &s->cache));
    WH_TRY(wh_sequence_create(s->cache, &s->sequence));
    size_t bytes = (size_t)CHUNK * info->vocabulary * sizeof(float);
    WH_TRY(wh_buffer_reserve(&s->logits, bytes, "the logits"));
    WH_TRY(wh_buffer_reserve(&s->reference_logits, bytes, "the logits"));
    WH_TRY(
        wh_buffer_reserve(&s->scratch, wh_linear_scratch_bytes(info->hidden, CHUNK), "the logits"));
    return wh_pass_create(&s->pass);
}

static wh_status score(scoring *s, wh_type kv_type, wh_quality *quality) {
    WH_TRY(prepare(s, kv_type));
    const wh_corpus *corpus = s->judge->corpus;
    const int32_t *ids = corpus->ids;
    for (int i = 0; i < corpus->count; ids += corpus->lengths[i++])
        WH_TRY(score_window(s, ids, corpus->lengths[i]));

    wh_cache_desc cache;
    wh_cache_size size;
    WH_TRY(wh_model_describe_cache(s->model, kv_type, kv_type, &cache));
    WH_TRY(wh_cache_measure(&cache, 1, 0, &size));
    double tokens = (double)s->sums.tokens, step = wh_median(s->step_seconds, s->steps);
    *quality = (wh_quality){kv_type, size.token_bytes, fmin(exp(s->sums.loss / tokens), DBL_MAX),
                            s->sums.divergence / tokens, 1 / fmax(step, 1e-9)};
    return WH_OK;
}

wh_status wh_judge_score(wh_judge *judge, const char *stage, const wh_model *model, wh_type kv_type,
                         wh_quality *quality) {
    scoring s = {judge, stage, model, .is_reference = !judge->reference};
    wh_status status = score(&s, kv_type, quality);
    wh_buffer_free(&s.scratch);
    wh_buffer_free(&s.reference_logits);
    wh_buffer_free(&s.logits);
    wh_pass_destroy(s.pass);
    wh_cache_destroy(s.cache);
    return status;
}
