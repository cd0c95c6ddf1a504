/* Parses numbers with units in integers, so that no rounding creeps in. */
#include "cli/cli.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/error.h"
#include "base/sizes.h"

/* 20 digits times 2^50 fit in 128 bits. */
typedef unsigned __int128 wide;
enum { MAX_DIGITS = 20, MAX_EXPONENT = 99 };

/* digits * 10^exponent */
typedef struct decimal {
    wide digits;
    int exponent;
} decimal;

/* The rest of the text, or NULL if it does not start with a number. */
static const char *read_decimal(const char *text, decimal *number) {
    int count = 0;
    for (bool fraction = false;; text++) {
        if (*text == '.' && !fraction) {
            fraction = true;
            continue;
        }
        if (!isdigit((unsigned char)*text)) break;
        if (++count > MAX_DIGITS) return NULL;
        number->digits = number->digits * 10 + (*text - '0');
        number->exponent -= fraction;
    }
    if (!count) return NULL;
    if (tolower((unsigned char)*text) != 'e') return text;
    char *end;
    long exponent = strtol(text + 1, &end, 10);
    if (end == text + 1 || exponent < -MAX_EXPONENT || exponent > MAX_EXPONENT) return NULL;
    number->exponent += (int)exponent;
    return end;
}

/* What the unit multiplies by; 0 if it is none of this kind's. */
static int64_t unit_factor(const char *unit, quantity_kind kind) {
    static const char prefixes[] = "kmgtp";
    static const struct {
        const char *ending; /* after the prefix, if any */
        quantity_kind kind;
        int base;
    } units[] = {
        {"", QUANTITY_COUNT, 1024},           {"i", QUANTITY_COUNT, 1024},
        {"", QUANTITY_BYTES, 1024},           {"i", QUANTITY_BYTES, 1024},
        {"iB", QUANTITY_BYTES, 1024},         {"B", QUANTITY_BYTES, 1000},
        {"", QUANTITY_BANDWIDTH, 1000},       {"B", QUANTITY_BANDWIDTH, 1000},
        {"B/s", QUANTITY_BANDWIDTH, 1000},    {"iB", QUANTITY_BANDWIDTH, 1024},
        {"iB/s", QUANTITY_BANDWIDTH, 1024},   {"", QUANTITY_ARITHMETIC, 1000},
        {"FLOPS", QUANTITY_ARITHMETIC, 1000}, {"FLOP/s", QUANTITY_ARITHMETIC, 1000},
        {"OPS", QUANTITY_ARITHMETIC, 1000},   {"op/s", QUANTITY_ARITHMETIC, 1000},
    };
    const char *prefix = *unit ? strchr(prefixes, tolower((unsigned char)*unit)) : NULL;
    int power = prefix ? (int)(prefix - prefixes) + 1 : 0;
    for (size_t i = 0; i < WH_COUNT(units); i++) {
        if (units[i].kind != kind || strcasecmp(unit + (power > 0), units[i].ending) != 0) continue;
        if (!power && units[i].ending[0] == 'i') continue;
        int64_t factor = 1;
        while (power--) factor *= units[i].base;
        return factor;
    }
    return 0;
}

wh_status quantity_parse(const char *option, const char *text, quantity_kind kind, int64_t high,
                         int64_t *value) {
    static const char *const examples[] = {
        [QUANTITY_COUNT] = "a whole number, such as 4096 or 32k",
        [QUANTITY_BYTES] = "a size, such as 8GB or 1.5GiB",
        [QUANTITY_BANDWIDTH] = "a rate, such as 50GB/s",
        [QUANTITY_ARITHMETIC] = "a rate, such as 2TFLOPS",
    };
    decimal number = {0};
    const char *unit = read_decimal(text + strspn(text, " "), &number);
    int64_t factor = unit ? unit_factor(unit + strspn(unit, " "), kind) : 0;

    wide amount = number.digits * factor;
    bool whole = true;
    for (; number.exponent > 0 && amount <= (wide)high; number.exponent--) amount *= 10;
    for (; number.exponent < 0; number.exponent++, amount /= 10) whole &= amount % 10 == 0;
    if (!factor || (kind == QUANTITY_COUNT && !whole))
        return WH_FAIL(WH_INVALID, "--%s is '%s'; it must be %s", option, text, examples[kind]);
    if (amount < 1 || amount > (wide)high)
        return WH_FAIL(WH_INVALID, "--%s is '%s'; it must come to a number from 1 to %" PRId64,
                       option, text, high);
    if ((kind == QUANTITY_BANDWIDTH || kind == QUANTITY_ARITHMETIC) && amount < 1000000)
        return WH_FAIL(WH_INVALID,
                       "--%s is '%s', under a million a second; give a unit, such as %s", option,
                       text, kind == QUANTITY_BANDWIDTH ? "GB/s" : "TFLOPS");
    *value = (int64_t)amount;
    return WH_OK;
}
