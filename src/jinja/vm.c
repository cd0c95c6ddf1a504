/* Counts a template's steps, memory and depth against their limits. */
#include <locale.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/sizes.h"
#include "jinja/value.h"

enum {
    MAX_DEPTH = 256,
    BASE_STEPS = 10 * 1000 * 1000,
    STEPS_PER_INPUT = 64,
    BASE_BYTES = 64 << 20,
    BYTES_PER_INPUT = 128,
    BASE_OUTPUT = 1 << 20,
    OUTPUT_PER_INPUT = 8,
};

typedef struct wh_allocation {
    struct wh_allocation *next;
    _Alignas(max_align_t) char data[];
} allocation;

static void run_guarded(wh_vm *vm, void (*work)(wh_vm *, void *), void *context) {
    if (!setjmp(vm->exit)) work(vm, context);
}

wh_status wh_vm_run(wh_vm *vm, size_t input_size, void (*work)(wh_vm *vm, void *context),
                    void *context) {
    vm->max_steps = BASE_STEPS + STEPS_PER_INPUT * input_size;
    vm->max_bytes = BASE_BYTES + BYTES_PER_INPUT * input_size;
    vm->max_output = BASE_OUTPUT + OUTPUT_PER_INPUT * input_size;
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain) return WH_FAIL(WH_NO_MEMORY, "out of memory for a locale");
    locale_t callers = uselocale(plain);
    run_guarded(vm, work, context);
    uselocale(callers);
    freelocale(plain);
    return vm->status;
}

void wh_vm_free(wh_vm *vm) {
    while (vm->allocations) {
        allocation *first = vm->allocations;
        vm->allocations = first->next;
        free(first);
    }
}

void wh_vm_fail(wh_vm *vm, wh_status status, const char *format, ...) {
    char cause[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    cause[wh_utf8_valid_length((wh_span){cause, strlen(cause)})] = '\0'; /* if it was cut short */
    if (vm->line) wh_set_error("chat template, line %d: %s", vm->line, cause);
    else wh_set_error("%s", cause);
    vm->status = status;
    longjmp(vm->exit, 1);
}

void *wh_vm_allocate(wh_vm *vm, size_t count, size_t size) {
    size_t bytes = wh_size_add(sizeof(allocation), wh_size_mul(count, size));
    vm->bytes = wh_size_add(vm->bytes, bytes);
    if (vm->bytes > vm->max_bytes)
        wh_vm_fail(vm, WH_UNSUPPORTED, "it needs over %zu MiB of memory, the limit for this input",
                   vm->max_bytes >> 20);
    allocation *added = calloc(1, bytes);
    if (!added) wh_vm_fail(vm, WH_NO_MEMORY, "out of memory: %zu bytes for a template", bytes);
    added->next = vm->allocations;
    vm->allocations = added;
    return added->data;
}

void wh_vm_count_steps(wh_vm *vm, size_t steps) {
    vm->steps = wh_size_add(vm->steps, steps);
    if (vm->steps > vm->max_steps)
        wh_vm_fail(vm, WH_UNSUPPORTED, "it takes over %zu steps, the limit for this input",
                   vm->max_steps);
}

void wh_vm_enter(wh_vm *vm) {
    wh_vm_count_steps(vm, 1);
    if (++vm->depth > MAX_DEPTH)
        wh_vm_fail(vm, WH_UNSUPPORTED, "it nests deeper than the limit of %d", MAX_DEPTH);
}
