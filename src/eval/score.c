/* Scores rows of logits on all threads. */
#include "eval/score.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/parallel.h"
#include "engine/sampler.h"
#include "kernels/kernels.h"

typedef struct scoring {
    const wh_predictions *p;
    const wh_logit_kernels *kernels;
    wh_scores *rows;
} scoring;

static void score_row(void *context, int64_t row, int worker) {
    (void)worker;
    const scoring *s = context;
    const wh_predictions *p = s->p;
    const float *logits = p->logits + row * p->vocabulary;
    double total = s->kernels->log_sum_exp(logits, p->vocabulary);
    s->rows[row].loss = total - logits[p->ids[row]];
    if (!p->reference) return;
    const float *reference = p->reference + row * p->vocabulary;
    double reference_total = s->kernels->log_sum_exp(reference, p->vocabulary);
    s->rows[row].reference_loss = reference_total - reference[p->ids[row]];
    double divergence =
        s->kernels->divergence(reference, logits, p->vocabulary, reference_total, total);
    s->rows[row].divergence = fmax(divergence, 0); /* rounding can leave it just below */
}

wh_status wh_score_predictions(const wh_predictions *p, int threads, wh_scores *sums) {
    const wh_kernels *kernels;
    WH_TRY(wh_get_kernels(&kernels));
    scoring s = {p, kernels->logits, wh_calloc(p->rows, sizeof *s.rows, "the scores")};
    if (!s.rows) return WH_NO_MEMORY;
    wh_parallel_for(threads, p->rows, score_row, &s);
    for (int row = 0; row < p->rows; row++, sums->tokens++) {
        sums->loss += s.rows[row].loss;
        sums->reference_loss += s.rows[row].reference_loss;
        sums->divergence += s.rows[row].divergence;
    }
    free(s.rows);
    if (isfinite(sums->loss) && isfinite(sums->reference_loss)) return WH_OK;
    return WH_FAIL(WH_INVALID, "a logit is not a finite number; " WH_NOT_FINITE_CAUSES);
}
