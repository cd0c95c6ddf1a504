/* Making a chat template from what a checkpoint's files hold. */
#ifndef WH_TEXT_CHAT_TEMPLATE_H
#define WH_TEXT_CHAT_TEMPLATE_H

#include <jansson.h>

#include "text/stream.h"
#include "writehead/chat.h"

/* wh_chat_template_create, with the constants as an object or NULL. */
wh_status wh_chat_template_compile(wh_span source, json_t *constants,
                                   wh_chat_template **chat_template);

/* The largest number that the template spells out, or 0. */
double wh_chat_template_largest_number(const wh_chat_template *chat_template);

#endif
