/* A small tokenizer.json for tests to vary. JSON is written with ' for ". */
#ifndef WH_TESTS_TOKENIZER_FILE_H
#define WH_TESTS_TOKENIZER_FILE_H

#include <jansson.h>

#include "writehead/tokenizer.h"

/* Ids below 256 are the bytes themselves. */
enum { ID_AB = 256, ID_ABC, ID_AA, ID_CUT /* E6 AD */, ID_FIRST_ADDED };

/* GPT-2's pipeline over those tokens, with the objects of `changes` merged into it. */
json_t *small_tokenizer_json(const char *changes);

/* Opens the JSON through a temporary file, and releases it. */
wh_status open_tokenizer_json(json_t *file, wh_tokenizer **tokenizer);

#endif
