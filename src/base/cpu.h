/* Which instruction set the kernels may use. */
#ifndef WH_BASE_CPU_H
#define WH_BASE_CPU_H

#include "writehead/base.h"

/* The instruction sets that this build has kernels for, each needing all those before it.
 * cmake/kernels.cmake gives their compiler flags. */
#ifdef __x86_64__
#define WH_ISAS(X) X(portable) X(avx2) X(avx512) X(avx512vnni) X(avx512bf16)
#elif defined(__aarch64__)
#define WH_ISAS(X) X(portable) X(neon) X(neondot) X(neonbf16)
#else
#define WH_ISAS(X) X(portable)
#endif

/* An index into WH_ISAS: the last that the CPU, the OS and WRITEHEAD_ISA allow. */
wh_status wh_choose_isa(int *isa);

#endif
