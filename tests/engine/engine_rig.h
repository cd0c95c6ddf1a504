/* Small models for the engine's tests, with the small tokenizer. */
#ifndef WH_TESTS_ENGINE_RIG_H
#define WH_TESTS_ENGINE_RIG_H

#include "scratch_folder.h"
#include "tokenizer_file.h"
#include "writehead/engine.h"

enum {
    RIG_VOCABULARY = 270, /* the tokenizer lacks the ids from ID_FIRST_ADDED on */
    RIG_CONTEXT = 768,
    RIG_LONG_CONTEXT = 1344,
    RIG_WINDOW = 70,
    ID_POISON = 0, /* its embedding is NaN */
    ID_EOS = '$',
};

/* Which of a model's two layers have a window. PEAKED, which stands apart, is for sparse decoding:
 * it has one window, RIG_LONG_CONTEXT, and heads that attend to few keys. */
typedef enum rig_kind {
    NO_WINDOW,
    ONE_WINDOW,
    ALL_WINDOWS,
    RIG_KINDS,
    PEAKED = RIG_KINDS
} rig_kind;

/* The machine that engines believe they run on. A pass over one row takes a time of 1. */
typedef struct rig_costs {
    double row;        /* for each further row */
    double draft_pass; /* the draft model's time, as a share of the model's */
} rig_costs;

#define RIG_CHEAP 0.02
extern rig_costs rig_machine; /* both are RIG_CHEAP at first */

/* A test group's set-up and tear-down. */
int rig_open(void **state);
int rig_close(void **state);

const wh_model *rig_model(rig_kind kind);

/* The bytes of this many tokens in both layers. */
size_t rig_bytes(wh_type type, wh_type value_type, int tokens);

/* Fills in the model and the tokenizer, and one thread unless desc asks for more. */
wh_engine *rig_engine(rig_kind kind, wh_engine_desc desc);

/* Fills tokens[count] with letters that depend on the seed. */
wh_prompt rig_prompt(int32_t *tokens, int count, int seed);

/* No request is open and no page is live. */
void assert_idle(const wh_engine *engine);

#endif
