/* The server's paths. */
#ifndef WH_SERVER_ROUTES_H
#define WH_SERVER_ROUTES_H

#include <time.h>

#include "server/access.h"
#include "server/dispatcher.h"

typedef struct routes {
    const service *service;
    access_rule access;
    metrics *metrics;
    dispatcher *dispatcher;
    time_t started;
    bool stopping;
} routes;

/* Its context is the routes. */
http_handler routes_handle;

#endif
