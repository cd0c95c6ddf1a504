/* Counts a decode step's bytes and operations. */
#include "planner/speed.h"

#include "base/sizes.h"

wh_status wh_attention_work(const wh_outline *outline, const wh_workload *workload, wh_work *work) {
    *work = (wh_work){0};
    for (int i = 0; i < outline->layer_count; i++) {
        wh_layer_outline layer = outline->layers[i];
        if (layer.kind == WH_LAYER_UNCACHED) continue;
        layer.kind = WH_LAYER_CACHED; /* a layer that borrows a cache reads it again */
        wh_footprint read;
        WH_TRY(wh_footprint_of(&(wh_outline){.layer_count = 1, .layers = &layer}, workload, &read));
        double keys =
            (double)(layer.window ? wh_min(workload->tokens, layer.window) : workload->tokens);
        work->bytes += (double)read.total_bytes;
        work->operations +=
            2 * keys * workload->batch * layer.heads * (layer.head_dim + layer.value_dim);
    }
    return WH_OK;
}

wh_work wh_weights_work(const wh_parameters *parameters, double weight_bytes, int batch) {
    return (wh_work){.bytes = weight_bytes *
                              (wh_parameters_active(parameters, batch) / parameters->total),
                     .operations = 2 * wh_parameters_active(parameters, 1) * batch};
}

bool wh_bytes_bind(wh_work work, wh_work rates) {
    return rates.operations == 0 || work.bytes / rates.bytes >= work.operations / rates.operations;
}

double wh_least_seconds(wh_work work, wh_work rates) {
    return wh_bytes_bind(work, rates) ? work.bytes / rates.bytes
                                      : work.operations / rates.operations;
}
