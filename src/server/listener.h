/* The address and the socket that the server listens on. */
#ifndef WH_SERVER_LISTENER_H
#define WH_SERVER_LISTENER_H

#include <netinet/in.h>

#include "writehead/base.h"

typedef union listener_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} listener_address;

/* The host's first address. An IPv6 one may be in brackets. flags are getaddrinfo's. */
wh_status listener_resolve(const char *host, int port, int flags, listener_address *address);

bool listener_is_loopback(const listener_address *address);

/* A socket that is bound but not yet listening. A port of 0 is replaced by the one chosen. */
wh_status listener_bind(listener_address *address, int *descriptor);

typedef struct listener_url {
    char text[96];
} listener_url;

/* Such as "http://[::1]:8000". */
listener_url listener_format(const listener_address *address);

#endif
