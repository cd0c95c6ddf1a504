/* The limits of this process's control group. */
#ifndef WH_BASE_CGROUP_H
#define WH_BASE_CGROUP_H

#include <stdint.h>

/* Whole CPUs allowed by the tightest quota on the group or its ancestors: at least 1, and INT_MAX
 * without a quota. root is put before /proc and /sys; it is "" outside tests. */
int wh_cgroup_cpus(const char *root);

/* The same for memory; INT64_MAX without a limit. */
int64_t wh_cgroup_bytes(const char *root);

#endif
