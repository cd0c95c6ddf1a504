/* The CPU quota of this process's control group. */
#ifndef WH_BASE_CGROUP_H
#define WH_BASE_CGROUP_H

/* Whole CPUs allowed by the tightest quota on the group or its ancestors: at least 1, and INT_MAX
 * without a quota. root is put before /proc and /sys; it is "" outside tests. */
int wh_cgroup_cpus(const char *root);

#endif
