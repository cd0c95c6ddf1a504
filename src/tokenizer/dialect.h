/* From Oniguruma's regular expressions, in which tokenizer.json is written, to PCRE2's. */
#ifndef WH_TOKENIZER_DIALECT_H
#define WH_TOKENIZER_DIALECT_H

#include "tokenizer/text.h"

/* Appends the pattern's equal under PCRE2_UTF | PCRE2_MULTILINE. Syntax that the two engines read
 * differently, and that has no rewrite here, is refused. */
wh_status wh_dialect_translate(const char *pattern, wh_list *translation);

#endif
