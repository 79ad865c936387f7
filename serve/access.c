#include "serve/access.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"

enum { MAX_KEY_FILE_BYTES = 4096 };

const char *rq_read_api_key(const char *path, rq_arena *arena, rq_error *error) {
    size_t size;
    char *key = rq_read_whole(arena, path, MAX_KEY_FILE_BYTES, &size, error);
    if (!key || !rq_text_make_plain(key, &size, path, error))
        return NULL;
    key += strspn(key, " \t\n");
    char *end = key;
    while (*end > ' ' && *end <= '~')
        end++;
    if (end == key || end[strspn(end, " \t\n")]) {
        rq_fail(error, "%s: must hold one key, in ASCII and with no spaces", path);
        return NULL;
    }
    *end = '\0';
    return key;
}

/* Only of an address in numbers. */
static bool is_loopback(const char *address) {
    struct in_addr four;
    struct in6_addr six;
    if (inet_pton(AF_INET, address, &four) == 1)
        return ntohl(four.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    return inet_pton(AF_INET6, address, &six) == 1 && IN6_IS_ADDR_LOOPBACK(&six);
}

typedef struct endpoint {
    char address[64], port[8];
} endpoint;

static endpoint spell(const struct sockaddr *address, socklen_t size) {
    endpoint spelt = {"", ""};
    getnameinfo(address, size, spelt.address, sizeof spelt.address, spelt.port, sizeof spelt.port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    return spelt;
}

static bool listen_at(rq_listener_socket *listener, const struct addrinfo *place, bool has_key,
                      rq_error *error) {
    endpoint spelt = spell(place->ai_addr, place->ai_addrlen);
    if (!has_key && !is_loopback(spelt.address))
        return rq_fail_usage(error, "other machines can reach %s, so it needs --api-key-file",
                             spelt.address);
    struct sockaddr_storage bound;
    socklen_t size = sizeof bound;
    const int fd = socket(place->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) != 0 ||
        bind(fd, place->ai_addr, place->ai_addrlen) != 0 || listen(fd, SOMAXCONN) != 0 ||
        getsockname(fd, (struct sockaddr *)&bound, &size) != 0) {
        rq_fail_errno(error, spelt.address, "listen");
        if (fd >= 0)
            close(fd);
        return rq_fail_in(error, "port %s", spelt.port);
    }
    spelt = spell((struct sockaddr *)&bound, size);
    listener->fd = fd;
    snprintf(listener->url, sizeof listener->url,
             place->ai_family == AF_INET6 ? "http://[%s]:%s" : "http://%s:%s", spelt.address,
             spelt.port);
    return true;
}

bool rq_listen(rq_listener_socket *listener, const char *host, uint16_t port, bool has_key,
               rq_error *error) {
    char service[8];
    snprintf(service, sizeof service, "%u", port);
    struct addrinfo *places;
    const int failure =
        getaddrinfo(host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &places);
    if (failure)
        return rq_fail_usage(error, "--host %s: %s", host, gai_strerror(failure));
    bool ok = false;
    for (const struct addrinfo *place = places; place && !ok; place = place->ai_next)
        ok = listen_at(listener, place, has_key, error);
    freeaddrinfo(places);
    return ok;
}

/* Any port will do, since a tunnel may lead here from another. */
static bool names_loopback(const char *host) {
    const bool is_bracketed = *host == '[';
    const char *start = host + is_bracketed, *end = strchrnul(start, is_bracketed ? ']' : ':');
    const char *port = end + (is_bracketed && *end);
    char name[64];
    if ((size_t)(end - start) >= sizeof name ||
        (*port && (*port != ':' || port[1 + strspn(port + 1, "0123456789")])))
        return false;
    snprintf(name, sizeof name, "%.*s", (int)(end - start), start);
    return strcasecmp(name, "localhost") == 0 || is_loopback(name);
}

/* A page can point its own name at loopback, but then that name is in Host. It cannot know a key.
 */
bool rq_check_caller(const rq_credentials *caller, const char *key, rq_refusal *refusal) {
    if (caller->origin)
        return rq_refuse(refusal, 403, "origin_refused",
                         "requests from web pages, which have an Origin, are refused");
    return key || (caller->host && names_loopback(caller->host)) ||
           rq_refuse(refusal, 403, "host_refused",
                     "without a key, the Host must be localhost or a loopback address");
}

/* Its time does not tell how much of a guess was right. */
static bool is_key(const char *guess, const char *key) {
    const size_t size = strlen(key), guessed = strlen(guess);
    volatile unsigned differences = size != guessed;
    for (size_t i = 0; i < guessed; i++)
        differences |= (unsigned char)(guess[i] ^ key[i % size]);
    return !differences;
}

bool rq_check_key(const rq_credentials *caller, const char *key, rq_refusal *refusal) {
    static const char scheme[] = "Bearer ";
    const char *given = caller->authorization;
    return !key ||
           (given && strncasecmp(given, scheme, strlen(scheme)) == 0 &&
            is_key(given + strlen(scheme), key)) ||
           rq_refuse(refusal, 401, "invalid_api_key",
                     "this server needs its key, as in \"Authorization: Bearer KEY\"");
}
