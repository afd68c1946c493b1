// The four cards, and the two fabrics that join them: the even ones are on InfiniBand, and the odd ones on Ethernet.
// On request all four are EFA devices instead, on one fabric.
#include <arpa/inet.h>

#include "model.h"

struct device devices[DEVICES];

static struct in6_addr address(const char *format, int fabric, int host) {
    char text[INET6_ADDRSTRLEN];
    struct in6_addr parsed;
    snprintf(text, sizeof text, format, fabric, host);
    inet_pton(AF_INET6, text, &parsed);
    return parsed;
}

static void create(struct device *device, int number) {
    int fabric = 1 + number % 2, host = 1 + number / 2;
    *device = (struct device){
        .number = number,
        .ethernet = fabric == 2,
        .guid = UINT64_C(0x0200000000000000) | fabric << 16 | host,
        .lid = fabric == 2 ? 0 : host,
        // Programs also use these addresses for TCP, which must not leave the machine.
        .ipv4 = address("::ffff:127.0.%d.%d", fabric, host),
        .ipv6 = address("2001:db8:%d::%d", fabric, host),
        .mtu = IBV_MTU_4096,
        // Numbers differ between the cards, so that one from the wrong card does not work by chance.
        .qps.first = 0x100 + 0x40000 * number,
        .keys.first = 0x100 + 0x100000 * number,
        .srqs.first = 0x100 + 0x40000 * number,
    };
    snprintf(device->name, sizeof device->name, "mlx5_%d", number);
    struct in6_addr link_local = address("fe80::200:0:%d:%d", fabric, host);
    if (!device->ethernet) {
        device->gids[device->gid_count++] = (struct gid_entry){link_local, IBV_GID_TYPE_IB};
        return;
    }
    const struct in6_addr addresses[] = {link_local, device->ipv4, device->ipv6};
    for (size_t at = 0; at < COUNT(addresses); at++) {
        device->gids[device->gid_count++] = (struct gid_entry){addresses[at], IBV_GID_TYPE_ROCE_V1};
        device->gids[device->gid_count++] = (struct gid_entry){addresses[at], IBV_GID_TYPE_ROCE_V2};
    }
}

// The addresses are those of the network interface beside the device. Its queue pairs' numbers have 16 bits, and its
// keys 24.
static void create_efa(struct device *device, int number) {
    enum { FABRIC = 3 };
    *device = (struct device){
        .number = number,
        .is_efa = true,
        .guid = UINT64_C(0x0200000000000000) | FABRIC << 16 | (number + 1),
        .ipv4 = address("::ffff:127.0.%d.%d", FABRIC, number + 1),
        .ipv6 = address("2001:db8:%d::%d", FABRIC, number + 1),
        .gids = {{address("fe80::200:0:%d:%d", FABRIC, number + 1), IBV_GID_TYPE_IB}},
        .gid_count = 1,
        .qps.first = 0x100 * (number + 1),
        .keys.first = 0x10 + 0x4000 * number,
    };
    snprintf(device->name, sizeof device->name, "efa_%d", number);
}

void devices_create(void) {
    const char *cards = getenv(CARDS_VARIABLE) ?: "";
    bool efa = strcmp(cards, "efa") == 0;
    if (!efa && *cards && strcmp(cards, "mlx5") != 0) die("%s is mlx5 or efa, not '%s'", CARDS_VARIABLE, cards);
    for (int number = 0; number < DEVICES; number++) (efa ? create_efa : create)(&devices[number], number);
}

bool is_ipv4(const void *gid) {
    struct in6_addr ip;
    memcpy(&ip, gid, sizeof ip);
    return IN6_IS_ADDR_V4MAPPED(&ip);
}

bool is_multicast(const void *gid) {
    const uint8_t *bytes = gid;
    return is_ipv4(gid) ? bytes[12] >> 4 == 0xe : bytes[0] == 0xff;
}

bool device_is_active(const struct device *device) { return !device->removed && !device->failed && !device->port_down; }

bool link_is_up(const struct device *from, const struct device *to) {
    return to && from->ethernet == to->ethernet && device_is_active(from) && device_is_active(to) && !from->all_cut &&
           !to->all_cut;
}

struct device *device_with_ip(const struct in6_addr *ip) {
    for (struct device *device = devices; device < devices + DEVICES; device++) {
        bool has_it = IN6_ARE_ADDR_EQUAL(ip, &device->ipv4) || IN6_ARE_ADDR_EQUAL(ip, &device->ipv6);
        // rdma_cm ignores EFA devices.
        if (has_it && !device->removed && !device->is_efa) return device;
    }
    return NULL;
}

struct device *device_with_lid(const struct device *from, uint16_t lid) {
    for (struct device *device = devices; device < devices + DEVICES; device++) {
        if (!from->ethernet && !device->ethernet && device->lid == lid) return device;
    }
    return NULL;
}

struct device *device_with_gid(const struct device *from, const void *gid) {
    for (struct device *device = devices; device < devices + DEVICES; device++) {
        for (uint32_t at = 0; at < device->gid_count && device->ethernet == from->ethernet; at++) {
            if (memcmp(&device->gids[at].gid, gid, sizeof(struct in6_addr)) == 0) return device;
        }
    }
    return NULL;
}
