/* Groups heads greedily, and then swaps pairs while that lowers the cost inside the groups. */
#include <math.h>
#include <stdlib.h>

#include "convert/fit.h"

/* The cost, in both directions, between a head and heads[count], among which `absent` is not. */
static double cost_with(wh_matrix costs, int head, const int *heads, int count, int absent) {
    double sum = 0;
    for (int i = 0; i < count; i++)
        if (heads[i] != absent)
            sum += wh_matrix_row(costs, head)[heads[i]] + wh_matrix_row(costs, heads[i])[head];
    return sum;
}

static void swap(int *a, int *b) {
    int kept = *a;
    *a = *b;
    *b = kept;
}

/* Each place takes the head, of those that are left, that is nearest to its group so far. */
static void group_greedily(wh_matrix costs, int members, int *order) {
    for (int place = 0; place < costs.rows; place++) {
        int size = place % members, best = place;
        double least = INFINITY;
        for (int i = place; i < costs.rows; i++) {
            double cost = cost_with(costs, order[i], order + place - size, size, -1);
            if (cost >= least) continue;
            least = cost;
            best = i;
        }
        swap(&order[place], &order[best]);
    }
}

/* False if no swap helped. */
static bool swap_pairs(wh_matrix costs, int members, int *order) {
    bool swapped = false;
    for (int i = 0; i < costs.rows; i++) {
        for (int j = (i / members + 1) * members; j < costs.rows; j++) {
            const int *first = order + i - i % members, *second = order + j - j % members;
            int a = order[i], b = order[j];
            double now =
                cost_with(costs, a, first, members, a) + cost_with(costs, b, second, members, b);
            double then =
                cost_with(costs, b, first, members, a) + cost_with(costs, a, second, members, b);
            if (!(then < now * (1 - 1e-9))) continue;
            swap(&order[i], &order[j]);
            swapped = true;
        }
    }
    return swapped;
}

/* Compares heads, or groups by their first. */
static int compare_first(const void *a, const void *b) { return *(const int *)a - *(const int *)b; }

void wh_group_heads(wh_matrix costs, int members, int *order) {
    for (int h = 0; h < costs.rows; h++) order[h] = h;
    group_greedily(costs, members, order);
    while (swap_pairs(costs, members, order)) continue;
    for (int h = 0; h < costs.rows; h += members)
        qsort(order + h, members, sizeof *order, compare_first);
    qsort(order, costs.rows / members, members * sizeof *order, compare_first);
}
