/* Text that knows which of its bytes are quoted: those that a chat template copied from a message.
 * No reserved token may be read from a quoted byte. */
#ifndef WH_TOKENIZER_PASSAGE_H
#define WH_TOKENIZER_PASSAGE_H

#include "tokenizer/text.h"

typedef struct wh_passage {
    wh_span text;
    const bool *quoted; /* [text.length]; NULL in text that is not a conversation */
} wh_passage;

/* A passage that is being written. A zeroed struct is empty. */
typedef struct wh_draft {
    wh_list text, quoted;
} wh_draft;

/* Appends source's bytes from start to end. */
wh_status wh_draft_copy(wh_draft *draft, wh_passage source, size_t start, size_t end);

/* Appends text in place of those bytes. It is quoted if any of them is. */
wh_status wh_draft_substitute(wh_draft *draft, wh_passage source, size_t start, size_t end,
                              wh_span text);

/* Appends source with `to` in place of each `from`, which is not empty. */
wh_status wh_draft_replace(wh_draft *draft, wh_passage source, wh_span from, wh_span to);

void wh_draft_free(wh_draft *draft);

static inline void wh_draft_clear(wh_draft *draft) { draft->text.bytes = draft->quoted.bytes = 0; }

static inline wh_passage wh_draft_passage(const wh_draft *draft) {
    return (wh_passage){wh_list_span(&draft->text),
                        draft->quoted.bytes ? draft->quoted.data : NULL};
}

#endif
