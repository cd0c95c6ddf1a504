/* Rewriting text so that its marks follow it. Text without marks pays nothing for them. */
#include "tokenizer/passage.h"

#include <stdlib.h>
#include <string.h>

static wh_status append_marked(wh_draft *draft, wh_span text, bool quoted) {
    WH_TRY(wh_list_reserve(&draft->quoted, text.length));
    memset((bool *)draft->quoted.data + draft->quoted.bytes, quoted, text.length);
    draft->quoted.bytes += text.length;
    return wh_list_append(&draft->text, text.data, text.length);
}

wh_status wh_draft_copy(wh_draft *draft, wh_passage source, size_t start, size_t end) {
    if (source.quoted) WH_TRY(wh_list_append(&draft->quoted, source.quoted + start, end - start));
    return wh_list_append(&draft->text, source.text.data + start, end - start);
}

wh_status wh_draft_substitute(wh_draft *draft, wh_passage source, size_t start, size_t end,
                              wh_span text) {
    if (!source.quoted) return wh_list_append(&draft->text, text.data, text.length);
    return append_marked(draft, text, memchr(source.quoted + start, true, end - start) != NULL);
}

wh_status wh_draft_replace(wh_draft *draft, wh_passage source, wh_span from, wh_span to) {
    wh_span text = source.text;
    size_t done = 0;
    for (const char *found;
         (found = memmem(text.data + done, text.length - done, from.data, from.length));) {
        size_t start = found - text.data;
        WH_TRY(wh_draft_copy(draft, source, done, start));
        done = start + from.length;
        WH_TRY(wh_draft_substitute(draft, source, start, done, to));
    }
    return wh_draft_copy(draft, source, done, text.length);
}

void wh_draft_free(wh_draft *draft) {
    free(draft->text.data);
    free(draft->quoted.data);
}
