/* Picks the kernels of the chosen instruction set. */
#include "kernels/kernels.h"

#include "base/cpu.h"
#include "base/tensor.h"

#define DECLARE(isa) extern const wh_kernels wh_kernels_##isa;
#define ADDRESS(isa) &wh_kernels_##isa,
WH_ISAS(DECLARE)

wh_status wh_get_kernels(const wh_kernels **kernels) {
    static const wh_kernels *const all[] = {WH_ISAS(ADDRESS)};
    int isa;
    WH_TRY(wh_choose_isa(&isa));
    *kernels = all[isa];
    return WH_OK;
}

const wh_kernels *wh_chosen_kernels(void) {
    const wh_kernels *kernels = &wh_kernels_portable;
    wh_get_kernels(&kernels);
    return kernels;
}

wh_status wh_convert(void *to, wh_type to_type, const void *from, wh_type from_type, size_t count) {
    const wh_kernels *kernels;
    WH_TRY(wh_get_kernels(&kernels));
    WH_TRY(wh_resolve_type("to", to_type, WH_F32, &to_type));
    WH_TRY(wh_resolve_type("from", from_type, WH_F32, &from_type));
    if (count == 0) return WH_OK;
    WH_REQUIRE(to);
    WH_REQUIRE(from);
    kernels->convert(to, to_type, from, from_type, count);
    return WH_OK;
}
