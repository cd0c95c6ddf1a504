/* The steps that conversion.c puts together. Each section is a file. */
#ifndef WH_CONVERT_STEPS_H
#define WH_CONVERT_STEPS_H

#include <jansson.h>

#include "checkpoint/checkpoint.h"
#include "convert/convert.h"
#include "convert/projections.h"

/* ---- texts.c: the tokens to calibrate on, and the others that the report scores ---- */

typedef struct wh_texts {
    const wh_conversion_desc *desc; /* with its defaults filled in; tokens may be 0 */
    const wh_model *model;
    const wh_tokenizer *tokenizer; /* only a user's text needs it */
    wh_conversion_report *report;  /* which is told where the tokens came from */

    int32_t start_id; /* what the tokenizer puts before a text; negative if nothing */
    wh_corpus calibration, evaluation;
} wh_texts;

/* Given the first four fields, takes what it can from the user's texts. The model need not be
 * loaded. */
wh_status wh_texts_read(wh_texts *t);

/* Has the loaded model write what is still missing. */
wh_status wh_texts_complete(wh_texts *t);
void wh_texts_free(wh_texts *t);

/* ---- calibration.c: text that runs through the original and the layers converted so far ---- */

typedef struct wh_calibration {
    const wh_model *model;
    const wh_corpus *corpus;
    int threads, hidden, batch_rows;
    int layer;  /* the next to convert */
    bool exact; /* no layer so far has lost anything */

    wh_pass *pass;
    wh_step *step;
    wh_arena arena;
    float *original, *converted; /* [tokens][hidden]: each model's residual */
    float *branch, *target;      /* [batch_rows][hidden] */
} wh_calibration;

/* Refuses a count of tokens that could not be held in memory beside a layer's matrices. */
wh_status wh_calibration_check_fit(const wh_model *model, int64_t tokens);

/* The loaded model and the corpus must outlive c. The caller closes c, even after a failure. */
wh_status wh_calibration_start(wh_calibration *c, const wh_model *model, const wh_corpus *corpus,
                               int threads);
void wh_calibration_close(wh_calibration *c);

/* Replaces the next layer, as wh_projections_read gives it, by one with kv_heads heads. */
wh_status wh_calibration_convert_layer(wh_calibration *c, wh_workspace *w, int kv_heads,
                                       wh_projections *p);

/* ---- rewrite.c: a copy of the tensors in which attention is replaced, a layer at a time ---- */

typedef struct wh_rewrite wh_rewrite;

/* Creates model.safetensors in the folder, and copies the tensors that stay as they are: all of
 * them, if kv_heads is the model's own. An adapter is merged in. The model must outlive the
 * rewrite. */
wh_status wh_rewrite_create(const wh_model *model, int kv_heads, const char *folder,
                            wh_rewrite **rewrite);
void wh_rewrite_destroy(wh_rewrite *rewrite);

/* A layer of the source, as wh_projections_read gives it. */
wh_status wh_rewrite_read_layer(const wh_rewrite *r, wh_workspace *w, int layer, wh_projections *p);

/* Each tensor keeps its type. */
wh_status wh_rewrite_write_layer(wh_rewrite *r, wh_workspace *w, int layer,
                                 const wh_projections *p);

wh_status wh_rewrite_finish(wh_rewrite *r);

/* ---- file_list.c and side_files.c: the files other than the weights ---- */

/* Fetches the files, and maps the name of each to its local path in the object `files`. They are
 * all that transformers or writehead reads but for weights and adapters, and the licence. */
wh_status wh_list_side_files(wh_checkpoint *checkpoint, json_t *files);

/* Writes config.json for kv_heads into the folder, and copies what wh_list_side_files finds. */
wh_status wh_write_side_files(const wh_model *model, int kv_heads, const char *folder);

#endif
