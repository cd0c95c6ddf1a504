/* Numbers with units, as people type them: 32k, 8GB, 1.5 GiB, 50GB/s. Case never matters. */
#ifndef WH_CLI_QUANTITY_H
#define WH_CLI_QUANTITY_H

#include "writehead/base.h"

typedef enum quantity_kind {
    QUANTITY_COUNT,      /* k is 1,024 and M is 1,024 k. It must come to a whole number. */
    QUANTITY_BYTES,      /* kB to PB are powers of 1,000; KiB to PiB, and k to P, of 1,024 */
    QUANTITY_BANDWIDTH,  /* bytes, with or without "/s"; but k to P are powers of 1,000 */
    QUANTITY_ARITHMETIC, /* k to P are powers of 1,000, with or without "FLOPS" or "op/s" */
} quantity_kind;

/* Reads the value of --option exactly, and rounds a fraction of a byte down. It must be from 1 to
 * high. A NULL text, of an option that was not given, leaves *value alone. */
wh_status quantity_parse(const char *option, const char *text, quantity_kind kind, int64_t high,
                         int64_t *value);

#endif
