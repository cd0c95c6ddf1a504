/* The release number, which the build passes in. */
#include "writehead/base.h"

const char *wh_version(void) { return WH_VERSION; }
