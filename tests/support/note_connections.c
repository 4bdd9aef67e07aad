/* Preloaded into a command, to write each host that it or its children look up or connect to in $CONNECTIONS. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>

static void note(const char *host)
{
    FILE *file = fopen(getenv("CONNECTIONS"), "a");

    fprintf(file, "%s\n", host);
    fclose(file);
}

int getaddrinfo(const char *host, const char *service, const struct addrinfo *hints, struct addrinfo **found)
{
    __typeof__(getaddrinfo) *real = dlsym(RTLD_NEXT, "getaddrinfo");

    if (host)
        note(host);
    return real(host, service, hints, found);
}

int connect(int descriptor, const struct sockaddr *to, socklen_t length)
{
    int (*real)(int, const struct sockaddr *, socklen_t) = dlsym(RTLD_NEXT, "connect");
    char host[NI_MAXHOST];

    if (to->sa_family != AF_UNIX && !getnameinfo(to, length, host, sizeof host, NULL, 0, NI_NUMERICHOST))
        note(host);
    return real(descriptor, to, length);
}
