/* Erasing parts of a panel. */
#include "kernels/panel.h"

#include <string.h>

void wh_erase_columns(const wh_panel *panel, char *data, int begin, int end) {
    size_t lane_bytes = panel->pack * wh_type_bytes(panel->type);
    for (int64_t step = 0; begin < end && step < panel->bytes; step += panel->step_bytes)
        memset(data + step + begin * lane_bytes, 0, (end - begin) * lane_bytes);
}

void wh_erase_depths(const wh_panel *panel, char *data, int begin, int end) {
    int bytes = wh_type_bytes(panel->type);
    for (int depth = begin; depth < end; depth++) {
        char *step = data + depth / panel->pack * panel->step_bytes;
        for (int at = depth % panel->pack * bytes; at < panel->step_bytes;
             at += panel->pack * bytes)
            memset(step + at, 0, bytes);
    }
}
