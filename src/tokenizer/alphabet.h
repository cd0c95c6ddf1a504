/* GPT-2's alphabet, which spells each of the 256 bytes as one printable character. */
#ifndef WH_TOKENIZER_ALPHABET_H
#define WH_TOKENIZER_ALPHABET_H

#include "tokenizer/text.h"

enum { WH_ALPHABET_END = 0x144 }; /* its characters are below this */

/* Appends the spelling of the bytes, as UTF-8. */
wh_status wh_alphabet_spell(wh_span bytes, wh_list *text);

/* Writes the bytes that a token spells, at most text.length, and returns their count. A token with
 * any character from outside the alphabet stands for itself. */
size_t wh_alphabet_read(wh_span text, char *bytes);

#endif
