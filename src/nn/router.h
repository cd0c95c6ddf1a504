/* Which experts a token goes to, and with what weights. */
#ifndef WH_NN_ROUTER_H
#define WH_NN_ROUTER_H

#include "writehead/base.h"

enum { WH_MAX_EXPERTS = 4096 };

typedef struct wh_routing {
    int experts;
    int chosen; /* for each token */
    /* The experts form equal groups, and a token chooses only in its open_groups best ones. A
     * group is as good as the sum of its `judges` best experts. */
    int groups, open_groups, judges;
    bool sigmoid;    /* scores are each logit's sigmoid; otherwise their softmax */
    bool normalized; /* the chosen scores are divided by their sum */
    float scale;     /* and then multiplied by this */
} wh_routing;

typedef struct wh_pick {
    int expert;
    float weight;
} wh_pick;

/* Turns logits[experts] into scores, and fills choices[chosen]. bias[experts], unless it is NULL,
 * sways the choice but not the weights. The experts are distinct, even if a logit is NaN. */
void wh_route(const wh_routing *routing, float *logits, const float *bias, wh_pick *choices);

#endif
