/* Character classes as the `tokenizers` library sees them. Its parts are built on several versions
 * of Unicode, none of which is that of PCRE2 or utf8proc. */
#ifndef WH_TOKENIZER_UNICODE_H
#define WH_TOKENIZER_UNICODE_H

#include "writehead/base.h"

typedef struct wh_code_range {
    int32_t first, last;
    char category[3]; /* the general category, such as "Lo" */
} wh_code_range;

/* What Unicode 15.0 to 16.0 assigned, in order: unknown to PCRE2 10.42, known to Oniguruma. */
const wh_code_range *wh_unicode_recent(size_t *count);

bool wh_unicode_is_space(int32_t code);

/* str.isspace, for chat templates, also counts four separators among the control characters. */
static inline bool wh_unicode_is_python_space(int32_t code) {
    return (code >= 0x1C && code <= 0x1F) || wh_unicode_is_space(code);
}

/* \w in Rust's regex crate. */
bool wh_unicode_is_word(int32_t code);

/* The normalizer of `tokenizers` has the tables of Unicode 9. True for later characters that would
 * be reordered or composed by newer tables, and for some that no table changes. */
bool wh_unicode_skips_normalization(int32_t code);

/* One character of the Digits and Punctuation pre-tokenizers, as Oniguruma patterns. */
extern const char wh_digit_pattern[], wh_punctuation_pattern[];

#endif
