/* Divides the user's text between calibration and the report, and samples what is missing. */
#include "convert/texts.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/sizes.h"

enum {
    LEAST_TOKENS = 16,        /* in a user's text */
    REPORT_TOKENS = 2048,     /* that are held out or sampled */
    MOST_GIVEN_TOKENS = 8192, /* that the report scores of a text of its own */
    SAMPLED_REPORT_WINDOWS = 4,
    TOKENS_PER_OPENING = 32,
    REPORT_SEED = 1,
    CALIBRATION_SEED = 2,
};

static wh_status encode(const wh_texts *t, wh_named_text text, int64_t wanted, int32_t **ids,
                        int64_t *count) {
    wh_status status = wh_corpus_encode(&t->source, text.text, wanted, ids, count);
    if (status != WH_OK) return WH_FAIL(status, "%s: %s", text.name, wh_last_error());
    if (*count >= LEAST_TOKENS) return WH_OK;
    return WH_FAIL(WH_INVALID,
                   "%s has %lld tokens, and needs at least %d; give a longer text, or none",
                   text.name, (long long)*count, LEAST_TOKENS);
}

static wh_status read_evaluation(wh_texts *t, wh_named_text text) {
    int32_t *ids = NULL;
    int64_t count;
    t->report_text = WH_REPORT_GIVEN;
    wh_status status = encode(t, text, MOST_GIVEN_TOKENS, &ids, &count);
    if (status == WH_OK)
        status = wh_corpus_cut(&t->report, &t->source, ids, count, t->window, MOST_GIVEN_TOKENS);
    free(ids);
    return status;
}

static wh_status divide(wh_texts *t, const int32_t *ids, int64_t count) {
    if (t->report_text != WH_REPORT_GIVEN) {
        int64_t held = wh_min(REPORT_TOKENS, count / 4);
        count -= held;
        t->report_text = WH_REPORT_HELD_OUT;
        WH_TRY(wh_corpus_cut(&t->report, &t->source, ids + count, held, t->window, held));
    }
    WH_TRY(wh_corpus_cut(&t->calibration, &t->source, ids, count, t->window, t->wanted));
    t->given_tokens = t->calibration.tokens;
    return WH_OK;
}

wh_status wh_texts_read(wh_texts *t, wh_named_text calibration, wh_named_text evaluation) {
    WH_TRY(wh_corpus_find_start(&t->source));
    if (evaluation.text) WH_TRY(read_evaluation(t, evaluation));
    if (!calibration.text) return WH_OK;
    if (evaluation.text &&
        (strstr(calibration.text, evaluation.text) || strstr(evaluation.text, calibration.text)) &&
        calibration.text[0])
        return WH_FAIL(WH_INVALID,
                       "%s and %s hold the same text, which would flatter the result; without an "
                       "evaluation text, the end of the calibration text is kept apart for that",
                       calibration.name, evaluation.name);
    /* The pieces of a long text do not depend on `wanted`, so that every method scores the same. */
    enum { MOST_TOKENS = 1 << 17 };
    int32_t *ids = NULL;
    int64_t count;
    wh_status status = encode(t, calibration, wh_max(t->wanted, MOST_TOKENS), &ids, &count);
    if (status == WH_OK) status = divide(t, ids, count);
    free(ids);
    return status;
}

wh_status wh_texts_complete(wh_texts *t) {
    if (t->report_text == WH_REPORT_SAMPLED) {
        int window = (int)wh_min(t->window, REPORT_TOKENS / SAMPLED_REPORT_WINDOWS);
        WH_TRY(
            wh_corpus_sample(&t->report, &t->source, SAMPLED_REPORT_WINDOWS, window, REPORT_SEED));
    }
    if (t->wanted == 0) return WH_OK;
    int windows = (int)wh_ceil_div(wh_max(0, t->wanted - t->given_tokens), t->window);
    WH_TRY(wh_corpus_sample(&t->calibration, &t->source, windows, t->window, CALIBRATION_SEED));
    t->sampled_tokens = t->calibration.tokens - t->given_tokens;
    int openings = (int)wh_ceil_div(t->calibration.tokens, TOKENS_PER_OPENING);
    return wh_corpus_add_openings(&t->calibration, &t->source, openings);
}

void wh_texts_free(wh_texts *t) {
    wh_corpus_free(&t->calibration);
    wh_corpus_free(&t->report);
}
