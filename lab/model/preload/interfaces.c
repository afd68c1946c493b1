// The network interfaces of the model's ports, which the machine's kernel knows nothing of.
#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <string.h>
#include <sys/socket.h>

#include "preload.h"

static struct ifaddrs entries[DEVICES];
static struct sockaddr_in addresses[DEVICES], mask = {.sin_family = AF_INET};

void interfaces_prepare(void) {
    mask.sin_addr.s_addr = htonl(0xffffff00);
    for (int at = 0; at < DEVICES; at++) {
        addresses[at] = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = shared->interfaces[at].ipv4};
        entries[at] = (struct ifaddrs){
            .ifa_next = at + 1 < DEVICES ? &entries[at + 1] : NULL,
            .ifa_name = shared->interfaces[at].name,
            .ifa_flags = IFF_UP | IFF_RUNNING,
            .ifa_addr = (struct sockaddr *)&addresses[at],
            .ifa_netmask = (struct sockaddr *)&mask,
        };
    }
}

// freeifaddrs frees the C library's list as one block, and so leaves these entries alone.
EXPORTED int getifaddrs(struct ifaddrs **list) {
    if (REAL(getifaddrs)(list) < 0) return -1;
    while (*list) list = &(*list)->ifa_next;
    if (shared) *list = entries;
    return 0;
}

// Only rdma_cm knows the ports' IPv6 addresses. A socket would look for one outside the machine.
EXPORTED int connect(int fd, __CONST_SOCKADDR_ARG address, socklen_t size) {
    const struct sockaddr_in6 *ipv6 = address.__sockaddr_in6__;
    for (int at = 0; shared && size >= sizeof *ipv6 && ipv6->sin6_family == AF_INET6 && at < DEVICES; at++) {
        if (IN6_ARE_ADDR_EQUAL(&ipv6->sin6_addr, &shared->interfaces[at].ipv6)) {
            errno = ENETUNREACH;
            return -1;
        }
    }
    return REAL(connect)(fd, address, size);
}
