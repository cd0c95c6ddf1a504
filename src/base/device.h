/* What an accelerator gives the library. Checks, plans and page tables stay on the CPU. */
#ifndef WH_BASE_DEVICE_H
#define WH_BASE_DEVICE_H

#include "base/error.h"

struct wh_attention_desc;
struct wh_attend_call;
struct wh_kv_shape;
struct wh_paged;
struct wh_write;

/* A call that fails with WH_DEVICE may have been done in part. */
struct wh_device {
    /* These two refuse what the device lacks. A shared prefix is whole segments of keys. */
    wh_status (*describe)(const wh_device *device, const struct wh_attention_desc *desc,
                          int *segment);
    wh_status (*check_shape)(const struct wh_kv_shape *shape);

    wh_status (*run)(wh_device *device, const struct wh_attend_call *call);

    wh_status (*allocate)(wh_device *device, size_t bytes, char **data);
    void (*release)(wh_device *device, char *data);
    wh_status (*copy_page)(wh_device *device, const struct wh_paged *paged, int32_t to,
                           int32_t from);
    /* check_write changes nothing, and refuses all that write would. */
    wh_status (*check_write)(wh_device *device, const struct wh_write *write,
                             const struct wh_paged *paged);
    wh_status (*write)(wh_device *device, const struct wh_write *write,
                       const struct wh_paged *paged, const int32_t *positions);
};

#endif
