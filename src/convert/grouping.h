/* Divides heads into equal groups of those that are most alike. */
#ifndef WH_CONVERT_GROUPING_H
#define WH_CONVERT_GROUPING_H

#include "convert/matrix.h"

/* costs[i][j] is what head j loses if it must use head i's key and value. order[heads] gets the
 * groups of `members` heads one after another, each in rising order, and sorted by their first. */
void wh_group_heads(wh_matrix costs, int members, int *order);

#endif
