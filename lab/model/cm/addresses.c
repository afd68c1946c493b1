// Binding, resolving and listening.
#include <infiniband/sa.h>

#include "cm.h"

static const struct in6_addr ipv4_any = {.s6_addr = {[10] = 0xff, 0xff}};
static const struct in6_addr ipv4_loopback = {.s6_addr = {[10] = 0xff, 0xff, 127, 0, 0, 1}};

struct endpoint endpoint_from(const void *socket_address) {
    union {
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } given;
    memcpy(&given, socket_address, sizeof given);
    if (given.v6.sin6_family == AF_INET6) return (struct endpoint){AF_INET6, given.v6.sin6_port, given.v6.sin6_addr};
    if (given.v4.sin_family != AF_INET) return (struct endpoint){.family = given.v4.sin_family};
    struct endpoint endpoint = {AF_INET, given.v4.sin_port, ipv4_any};
    memcpy(&endpoint.ip.s6_addr[12], &given.v4.sin_addr, 4);
    return endpoint;
}

// The kernel takes loopback for any address, and all of 127.0.0.0/8 for loopback. Here the cards have their addresses
// in that range, so only 127.0.0.1 counts.
static bool is_wildcard(const struct endpoint *endpoint) {
    const struct in6_addr *ip = &endpoint->ip;
    return IN6_IS_ADDR_UNSPECIFIED(ip) || IN6_IS_ADDR_LOOPBACK(ip) || IN6_ARE_ADDR_EQUAL(ip, &ipv4_any) ||
           IN6_ARE_ADDR_EQUAL(ip, &ipv4_loopback);
}

static int check_port(const struct id *id, bool reuse) {
    FOR_EACH(struct id, other, &ids) {
        if (other == id || !other->owns_port || other->port_space != id->port_space) continue;
        if (other->here.port != id->here.port || (reuse && other->reuses_address)) continue;
        if (id->family_only && other->family_only && id->here.family != other->here.family) continue;
        if (is_wildcard(&id->here) || is_wildcard(&other->here)) return EADDRNOTAVAIL;
        if (IN6_ARE_ADDR_EQUAL(&id->here.ip, &other->here.ip)) return EADDRINUSE;
    }
    return 0;
}

static int take_port(struct id *id) {
    enum { FIRST = 32768, PORTS = 28232 };
    static uint32_t next;
    if (id->here.port) return check_port(id, id->reuses_address);
    for (int tries = 0; tries < PORTS; tries++) {
        id->here.port = htons(FIRST + next++ % PORTS);
        if (check_port(id, false) == 0) return 0;
    }
    return EADDRNOTAVAIL;
}

static int bind_to(struct id *id, struct endpoint address) {
    // librdmacm binds to InfiniBand's own wildcard, to find out whether the kernel knows that family.
    if (address.family != AF_INET && address.family != AF_INET6 && address.family != AF_IB) return EAFNOSUPPORT;
    if (id->state != IDLE) return EINVAL;
    struct device *device = device_with_ip(&address.ip);
    if (!device && !is_wildcard(&address)) return EADDRNOTAVAIL;
    id->here = address;
    if (!id->family_only_set) id->family_only = address.family == AF_INET;
    int error = take_port(id);
    if (error) return error;
    id->there.family = address.family;
    id->device = device;
    id->owns_port = true;
    id->state = BOUND;
    return 0;
}

int bind_address(struct cm_command *command) {
    const struct rdma_ucm_bind *in = command->in;
    return bind_to(command->id, endpoint_from(&in->addr));
}

int bind_ip(struct cm_command *command) {
    const struct rdma_ucm_bind_ip *in = command->in;
    return bind_to(command->id, endpoint_from(&in->addr));
}

static struct device *first_active_device(void) {
    for (struct device *device = devices; device < devices + DEVICES; device++) {
        if (device_is_active(device) && !device->is_efa) return device;
    }
    return NULL;
}

// Every card is this machine's, so an identifier that is not bound to one leaves from the card that it dials.
static int find_devices(struct id *id) {
    if (is_wildcard(&id->there)) {
        if (!id->device) id->here.ip = id->there.family == AF_INET ? ipv4_loopback : in6addr_loopback;
        id->peer_device = id->device = id->device ?: first_active_device();
        return id->device ? 0 : -ENODEV;
    }
    struct device *peer = device_with_ip(&id->there.ip), *own = id->device ?: peer;
    // A datagram identifier resolves a group's address to find the device that it will join on.
    if (is_multicast(&id->there.ip) && id->device) return 0;
    if (!peer) return -ENODEV;
    if (own->ethernet != peer->ethernet || !device_is_active(own)) return -EHOSTUNREACH;
    if (!id->device) id->here.ip = id->there.ip;
    id->device = own;
    id->peer_device = peer;
    return 0;
}

static int resolve(struct id *id, struct endpoint source, struct endpoint destination) {
    if (destination.family == AF_IB) return EAFNOSUPPORT;
    if (id->state == IDLE) {
        if (!source.family) {
            source = (struct endpoint){destination.family, 0, destination.family == AF_INET ? ipv4_any : in6addr_any};
        }
        int error = bind_to(id, source);
        if (error) return error;
    }
    if (id->state != BOUND || id->here.family != destination.family) return EINVAL;
    id->there = destination;
    int status = find_devices(id);
    if (status == 0) id->state = ADDRESS_RESOLVED;
    id_report(id, status ? EVENT_ADDR_ERROR : EVENT_ADDR_RESOLVED, status, (struct rdma_ucm_event_resp){0});
    return 0;
}

int resolve_address(struct cm_command *command) {
    const struct rdma_ucm_resolve_addr *in = command->in;
    return resolve(command->id, endpoint_from(&in->src_addr), endpoint_from(&in->dst_addr));
}

int resolve_ip(struct cm_command *command) {
    const struct rdma_ucm_resolve_ip *in = command->in;
    return resolve(command->id, endpoint_from(&in->src_addr), endpoint_from(&in->dst_addr));
}

static int take_route(struct id *id, enum ibv_mtu mtu) {
    if (id->state != ADDRESS_RESOLVED || !id->peer_device) return EINVAL;
    id->mtu = mtu;
    id->has_route = true;
    id->state = ROUTE_RESOLVED;
    id_report(id, EVENT_ROUTE_RESOLVED, 0, (struct rdma_ucm_event_resp){0});
    return 0;
}

// InfiniBand's subnet manager knows both ports. On Ethernet, only the local interface's MTU counts.
int resolve_route(struct cm_command *command) {
    struct id *id = command->id;
    if (!id->peer_device) return EINVAL;
    return take_route(id, id->device->ethernet ? id->device->mtu : MIN(id->device->mtu, id->peer_device->mtu));
}

// A path of the program's own making takes the place of resolving one. Only its MTU matters here.
int set_path(struct cm_command *command) {
    const struct rdma_ucm_set_option *in = command->in;
    struct ibv_path_data data;
    if (in->optlen == 0 || in->optlen % sizeof data) return EINVAL;
    if (!copy_in(command->caller->pid, &data, in->optval, sizeof data)) return EFAULT;
    if (data.flags != (IB_PATH_GMP | IB_PATH_PRIMARY | IB_PATH_BIDIRECTIONAL)) return EINVAL;
    return take_route(command->id, data.path.mtu & 0x3f);
}

int listen_for_requests(struct cm_command *command) {
    enum { MAX_BACKLOG = 1024 };
    const struct rdma_ucm_listen *in = command->in;
    struct id *id = command->id;
    int error = id->state == BOUND ? 0 : bind_to(id, (struct endpoint){AF_INET, 0, ipv4_any});
    if (!error && id->reuses_address) error = check_port(id, false);
    if (error) return error;
    id->reuses_address = false;
    id->backlog = in->backlog == 0 || in->backlog > MAX_BACKLOG ? MAX_BACKLOG : in->backlog;
    id->state = LISTENING;
    return 0;
}

struct id *listener_for(uint16_t port_space, const struct endpoint *destination) {
    FOR_EACH(struct id, id, &ids) {
        if (id->state != LISTENING || id->port_space != port_space || id->here.port != destination->port) continue;
        if (is_wildcard(&id->here) ? !id->family_only || id->here.family == destination->family
                                   : IN6_ARE_ADDR_EQUAL(&id->here.ip, &destination->ip)) {
            return id;
        }
    }
    return NULL;
}
