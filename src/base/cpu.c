/* Chooses the instruction set, once a process. */
#include "base/cpu.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/sizes.h"

#define NAME(isa) #isa,
#define WORD(isa) " " #isa
static const char *const names[] = {WH_ISAS(NAME)};

#ifdef __x86_64__
#include <cpuid.h>

/* The compiler's test covers both the CPU and whether the OS saves the registers. */
#define HAS(feature) __builtin_cpu_supports(feature)

static bool has_f16c(void) { /* which clang's test does not know */
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

static int best_isa(void) {
    __builtin_cpu_init();
    if (!HAS("avx2") || !HAS("fma") || !HAS("bmi2") || !has_f16c()) return 0;
    if (!HAS("avx512f") || !HAS("avx512bw") || !HAS("avx512dq") || !HAS("avx512vl")) return 1;
    if (!HAS("avx512vnni")) return 2;
    return HAS("avx512bf16") ? 4 : 3;
}
#elif defined(__aarch64__)
#include <sys/auxv.h>

/* NEON itself is part of the architecture's ABI. */
static int best_isa(void) {
    if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return 1;
    return getauxval(AT_HWCAP2) & HWCAP2_BF16 ? 3 : 2;
}
#else
static int best_isa(void) { return 0; }
#endif

static int chosen = -1;
static char unknown_cap[64];

static void choose(void) {
    const char *cap = getenv("WRITEHEAD_ISA");
    if (!cap || !*cap) cap = names[WH_COUNT(names) - 1];
    for (int isa = 0; isa < (int)WH_COUNT(names); isa++)
        if (strcmp(cap, names[isa]) == 0) chosen = (int)wh_min(isa, best_isa());
    if (chosen < 0) snprintf(unknown_cap, sizeof unknown_cap, "%s", cap);
}

wh_status wh_choose_isa(int *isa) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, choose);
    if (chosen < 0)
        return WH_FAIL(WH_INVALID, "WRITEHEAD_ISA is '%s'; it must be one of:" WH_ISAS(WORD),
                       unknown_cap);
    *isa = chosen;
    return WH_OK;
}

wh_status wh_isa(const char **name) {
    WH_REQUIRE(name);
    int isa;
    WH_TRY(wh_choose_isa(&isa));
    *name = names[isa];
    return WH_OK;
}
