/* Rewrites text so that its marks follow it. Text without marks pays nothing for them. */
#include <stdlib.h>

#include "tokenizer/tokenizer.h"

wh_status wh_marked_copy(wh_marked_list *out, wh_marked_text source, size_t start, size_t end) {
    if (source.untrusted)
        WH_TRY(wh_list_append(&out->untrusted, source.untrusted + start, end - start));
    return wh_list_append(&out->text, source.text.data + start, end - start);
}

wh_status wh_marked_substitute(wh_marked_list *out, wh_marked_text source, size_t start, size_t end,
                               wh_span text) {
    if (source.untrusted) {
        WH_TRY(wh_list_reserve(&out->untrusted, text.length));
        bool any = memchr(source.untrusted + start, true, end - start) != NULL;
        memset((bool *)out->untrusted.data + out->untrusted.bytes, any, text.length);
        out->untrusted.bytes += text.length;
    }
    return wh_list_append(&out->text, text.data, text.length);
}

wh_status wh_marked_replace(wh_marked_list *out, wh_marked_text source, wh_span from, wh_span to) {
    wh_span text = source.text;
    size_t done = 0;
    for (const char *found;
         (found = memmem(text.data + done, text.length - done, from.data, from.length));) {
        size_t start = found - text.data;
        WH_TRY(wh_marked_copy(out, source, done, start));
        done = start + from.length;
        WH_TRY(wh_marked_substitute(out, source, start, done, to));
    }
    return wh_marked_copy(out, source, done, text.length);
}

void wh_marked_free(wh_marked_list *out) {
    free(out->text.data);
    free(out->untrusted.data);
}
