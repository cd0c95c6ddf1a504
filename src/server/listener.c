/* Finds an address and binds a socket to it. */
#include "server/listener.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"

/* What the kernel may hold for a client that does not read. By default it holds megabytes. */
enum { UNSENT_BYTES = 64 << 10 };

wh_status listener_resolve(const char *host, int port, int flags, listener_address *address) {
    int length = (int)strnlen(host, NI_MAXHOST);
    int bracket = host[0] == '[' && host[length - 1] == ']';
    char name[NI_MAXHOST + 1], service[16];
    snprintf(name, sizeof name, "%.*s", length - 2 * bracket, host + bracket);
    snprintf(service, sizeof service, "%d", port);

    struct addrinfo *found, hints = {.ai_flags = flags, .ai_socktype = SOCK_STREAM};
    int error = getaddrinfo(name, service, &hints, &found);
    if (error) return WH_FAIL(WH_NETWORK, "cannot find host '%s': %s", host, gai_strerror(error));
    memcpy(address, found->ai_addr, found->ai_addrlen);
    freeaddrinfo(found);
    return WH_OK;
}

bool listener_is_loopback(const listener_address *address) {
    if (address->any.sa_family == AF_INET)
        return ntohl(address->v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    const struct in6_addr *v6 = &address->v6.sin6_addr;
    return IN6_IS_ADDR_LOOPBACK(v6) ||
           (IN6_IS_ADDR_V4MAPPED(v6) && v6->s6_addr[12] == IN_LOOPBACKNET);
}

static bool set_option(int descriptor, int level, int name, int value) {
    return setsockopt(descriptor, level, name, &value, sizeof value) == 0;
}

wh_status listener_bind(listener_address *address, int *descriptor) {
    socklen_t length = address->any.sa_family == AF_INET ? sizeof address->v4 : sizeof address->v6;
    int bound = socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (bound < 0 || !set_option(bound, SOL_SOCKET, SO_REUSEADDR, 1) ||
        bind(bound, &address->any, length) != 0 ||
        getsockname(bound, &address->any, &length) != 0) {
        const char *cause = strerror(errno);
        if (bound >= 0) close(bound);
        return WH_FAIL(WH_NETWORK, "cannot listen on %s: %s; choose another --host or --port",
                       listener_format(address).text, cause);
    }
    /* Accepted sockets inherit these, and would work without them. */
    set_option(bound, IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(bound, IPPROTO_TCP, TCP_NOTSENT_LOWAT, UNSENT_BYTES);
    *descriptor = bound;
    return WH_OK;
}

listener_url listener_format(const listener_address *address) {
    bool v6 = address->any.sa_family == AF_INET6;
    char host[INET6_ADDRSTRLEN] = "";
    const void *number = v6 ? (const void *)&address->v6.sin6_addr : &address->v4.sin_addr;
    inet_ntop(address->any.sa_family, number, host, sizeof host);
    listener_url url;
    snprintf(url.text, sizeof url.text, "http://%s%s%s:%d", v6 ? "[" : "", host, v6 ? "]" : "",
             ntohs(v6 ? address->v6.sin6_port : address->v4.sin_port));
    return url;
}
