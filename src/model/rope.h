/* RoPE's frequencies, from a config's old or new spelling. */
#ifndef WH_MODEL_ROPE_H
#define WH_MODEL_ROPE_H

#include "checkpoint/config.h"

/* Where one kind of layer's settings are, and what holds where they are silent. */
typedef struct wh_rope_source {
    const wh_config *config;
    wh_config section;
    const char *theta_key; /* in config; the section's rope_theta wins */
    double theta;
    double fraction; /* of a head that turns; 0: all, and no other is supported */
    int head_dim, context;
} wh_rope_source;

typedef struct wh_rope_settings {
    int dims;                          /* that turn */
    bool scaled;                       /* its kind is not "default" */
    float gain;                        /* of those dimensions */
    float frequencies[WH_MAX_DIM / 2]; /* [dims / 2] */
} wh_rope_settings;

/* rope_scaling, or else rope_parameters. */
wh_status wh_rope_find_section(const wh_config *config, wh_config *section);

wh_status wh_rope_read(const wh_rope_source *source, wh_rope_settings *rope);

/* The context that the config states, or the longer one that its YaRN settings reach. Settings
 * that wh_rope_read would refuse extend nothing. */
int wh_rope_context(const wh_config *config, int context);

/* The factor that DeepSeek puts on attention's scale when its RoPE is scaled. */
wh_status wh_rope_read_score_gain(const wh_config *section, double *gain);

#endif
