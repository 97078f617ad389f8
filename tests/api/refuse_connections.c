/* Preloaded, this notes and refuses every look-up and connection, including those of native libraries. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>

static void note(const char *call, const char *host) {
    FILE *file = fopen(getenv("REFUSED_CONNECTIONS"), "a");
    fprintf(file, "%s %s\n", call, host ? host : "");
    fclose(file);
}

int getaddrinfo(const char *host, const char *port, const struct addrinfo *hints, struct addrinfo **found) {
    note("getaddrinfo", host);
    return EAI_FAIL;
}

int connect(int socket, const struct sockaddr *address, socklen_t size) {
    if (address->sa_family != AF_INET && address->sa_family != AF_INET6) {
        int (*own)(int, const struct sockaddr *, socklen_t) = dlsym(RTLD_NEXT, "connect");
        return own(socket, address, size);
    }
    char host[NI_MAXHOST] = "";
    getnameinfo(address, size, host, sizeof host, NULL, 0, NI_NUMERICHOST);
    note("connect", host);
    errno = ECONNREFUSED;
    return -1;
}
