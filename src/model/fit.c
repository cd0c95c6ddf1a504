/* Compares a model's size with the memory, and words the refusal. */
#include "model/model.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"

/* For the program, the pieces of the file being packed, a pass and a small cache. */
#define WORKING_BYTES ((size_t)128 << 20)

static size_t needed_bytes(double weights, wh_type type) {
    size_t count = weights < 0x1p63 ? (size_t)weights : SIZE_MAX;
    return wh_size_add(wh_weight_bytes(type, count), WORKING_BYTES);
}

typedef struct size_text {
    char text[32];
} size_text;

/* In integers, since the caller's locale would change a decimal point. */
static size_text in_gib(size_t bytes) {
    size_text size;
    size_t hundredths = (size_t)llround((double)bytes / 0x1p30 * 100);
    snprintf(size.text, sizeof size.text, "%zu.%02zu GiB", hundredths / 100, hundredths % 100);
    return size;
}

wh_status wh_check_fit(const wh_model *model, double weights, wh_type type) {
    const char *name = wh_checkpoint_name(model->checkpoint), *int8 = model->int8_advice;
    size_t available = wh_available_memory();
    size_t needed = needed_bytes(weights, type), least = needed_bytes(weights, WH_INT8);
    const char *overcommit = getenv("WRITEHEAD_OVERCOMMIT");
    if (needed <= available || (overcommit && strcmp(overcommit, "1") == 0)) return WH_OK;
    wh_set_error("%s needs %s of memory with %s weights, but only %s is available", name,
                 in_gib(needed).text, wh_type_name(type), in_gib(available).text);
    if (int8 && least <= available) {
        wh_set_error("%s; with %s it needs %s", wh_last_error(), int8, in_gib(least).text);
    } else {
        if (int8 && type != WH_INT8)
            wh_set_error("%s, and even %s needs %s", wh_last_error(), int8, in_gib(least).text);
        wh_set_error("%s; free some memory, or choose a smaller model", wh_last_error());
    }
    return WH_FAIL(WH_NO_MEMORY, "%s (WRITEHEAD_OVERCOMMIT=1 loads it anyway, as into swap)",
                   wh_last_error());
}
