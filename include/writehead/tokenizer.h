/* Text to token ids and back, from a Hugging Face tokenizer.json. Part of libwritehead-engine.
 *
 * A tokenizer never changes once it is open, so threads may share it. */
#ifndef WRITEHEAD_TOKENIZER_H
#define WRITEHEAD_TOKENIZER_H

#include "writehead/base.h"

typedef struct wh_tokenizer wh_tokenizer;

/* Reads this one file; wh_model_open_tokenizer also applies a checkpoint's others. A part of the
 * file that would change the ids and is not implemented is refused by name. */
WH_API wh_status wh_tokenizer_open(const char *path, wh_tokenizer **tokenizer);
WH_API void wh_tokenizer_destroy(wh_tokenizer *tokenizer);

/* Encodes length bytes of UTF-8. With add_special, the ids that the file's post-processor puts
 * around a text, such as BOS, are added. The caller frees *ids with free(). */
WH_API wh_status wh_tokenizer_encode(const wh_tokenizer *tokenizer, const char *text, size_t length,
                                     bool add_special, int32_t **ids, size_t *count);

/* A token's bytes, which may be part of a character; NULL if no token has this id. */
WH_API const char *wh_tokenizer_bytes(const wh_tokenizer *tokenizer, int32_t id, size_t *length);

/* Whether the token is special, as BOS and the pad token are: one that transformers leaves out of a
 * text under skip_special_tokens. */
WH_API bool wh_tokenizer_is_special(const wh_tokenizer *tokenizer, int32_t id);

/* Turns ids into text as they arrive. Every piece is whole UTF-8: the start of a character is held
 * back until its end comes, and bytes that form no character become U+FFFD. */
typedef struct wh_decoder wh_decoder;

/* The tokenizer must outlive the decoder. */
WH_API wh_status wh_decoder_create(const wh_tokenizer *tokenizer, wh_decoder **decoder);
WH_API void wh_decoder_destroy(wh_decoder *decoder);

/* Says that the tokens up to the next wh_decoder_finish continue a prompt. Otherwise they start a
 * text, from which tokenizers such as Llama 2's drop the first space. */
WH_API void wh_decoder_continue(wh_decoder *decoder);

/* *text, which may be empty, is valid until the next call on this decoder. */
WH_API wh_status wh_decoder_push(wh_decoder *decoder, int32_t id, const char **text,
                                 size_t *length);

/* Ends the text: gives what was held back, and readies the decoder for another. */
WH_API void wh_decoder_finish(wh_decoder *decoder, const char **text, size_t *length);

#endif
