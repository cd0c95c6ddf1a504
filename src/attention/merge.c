/* Joins results over disjoint keys. Each is a softmax state whose maximum is its log-sum-exp and
 * whose sum is 1. */
#include <math.h>

#include "formats/tensor.h"
#include "kernels/kernels.h"
#include "writehead/attention.h"

enum { STATE_FLOATS = WH_STATE_VALUES + WH_MAX_DIM };

static wh_type type_of(const wh_partial *part) { return part->type ? part->type : WH_F32; }

static char *row_of(const wh_partial *part, int64_t row, int value_dim) {
    return (char *)part->out + row * value_dim * wh_type_bytes(type_of(part));
}

static wh_status check_parts(const wh_partial *parts, int count, const wh_partial *merged) {
    wh_type type;
    for (int i = 0; i < count; i++) {
        if (!parts[i].out || !parts[i].lse)
            return WH_FAIL(WH_INVALID, "part %d needs both its out and its lse", i);
        WH_TRY(wh_resolve_type("a part", parts[i].type, WH_F32, &type));
    }
    WH_REQUIRE(merged->out);
    return wh_resolve_type("merged", merged->type, WH_F32, &type);
}

wh_status wh_merge(const wh_partial *parts, int count, int64_t rows, int value_dim,
                   const wh_partial *merged) {
    WH_REQUIRE(parts);
    WH_REQUIRE(merged);
    const wh_kernels *kernels;
    WH_TRY(wh_get_kernels(&kernels));
    WH_TRY(wh_check_range("count", count, 1, WH_MAX_BATCH));
    WH_TRY(wh_check_range("rows", rows, 0, WH_MAX_TOKENS));
    WH_TRY(wh_check_range("value_dim", value_dim, 1, WH_MAX_DIM));
    if (rows) WH_TRY(check_parts(parts, count, merged));

    wh_head head = {
        .value_dim = value_dim, .value_columns = value_dim, .scale_log2 = (float)M_LOG2E};
    _Alignas(WH_LINE) float total[STATE_FLOATS] = {0}, part[STATE_FLOATS] = {0};
    for (int64_t row = 0; row < rows; row++) {
        total[WH_STATE_SUM] = 0;
        for (int i = 0; i < count; i++) {
            part[WH_STATE_MAX] = parts[i].lse[row];
            part[WH_STATE_SUM] = parts[i].lse[row] == -INFINITY ? 0 : 1;
            kernels->convert(part + WH_STATE_VALUES, WH_F32, row_of(&parts[i], row, value_dim),
                             type_of(&parts[i]), value_dim);
            kernels->fold(&head, total, part);
        }
        float sum = total[WH_STATE_SUM];
        kernels->finish(&head, total, sum, row_of(merged, row, value_dim), type_of(merged));
        if (merged->lse) merged->lse[row] = sum == 0 ? -INFINITY : total[WH_STATE_MAX] + logf(sum);
    }
    return WH_OK;
}
