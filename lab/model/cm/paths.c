// What an identifier says of its addresses, its path, and the attributes for its queue pair.
#include <infiniband/sa.h>

#include "cm.h"

// The kernel's struct sockaddr_ib.
struct infiniband_address {
    sa_family_t family;
    __be16 pkey;
    __be32 flow;
    struct in6_addr gid;
    __be64 service, service_mask;
    uint64_t scope;
};

// On Ethernet an address is its own GID, and the kernel prefers RoCE v2.
uint8_t gid_index(const struct device *device, const struct endpoint *endpoint) {
    for (uint8_t index = device->gid_count; index-- > 0;) {
        if (IN6_ARE_ADDR_EQUAL(&device->gids[index].gid, &endpoint->ip)) return index;
    }
    return 0;
}

static struct in6_addr gid_of(const struct device *device, const struct endpoint *endpoint) {
    return device ? device->gids[gid_index(device, endpoint)].gid : in6addr_any;
}

static uint16_t write_ip(const struct endpoint *endpoint, void *to) {
    struct sockaddr_in v4 = {.sin_family = AF_INET, .sin_port = endpoint->port};
    struct sockaddr_in6 v6 = {.sin6_family = endpoint->family, .sin6_port = endpoint->port, .sin6_addr = endpoint->ip};
    memcpy(&v4.sin_addr, &endpoint->ip.s6_addr[12], 4);
    uint16_t size = endpoint->family == AF_INET ? sizeof v4 : endpoint->family ? sizeof v6 : 0;
    memcpy(to, endpoint->family == AF_INET ? (void *)&v4 : (void *)&v6, size);
    return size;
}

static uint16_t write_gid(const struct id *id, const struct device *device, const struct endpoint *endpoint, void *to) {
    struct infiniband_address address = {
        .family = AF_IB,
        .pkey = 0xffff,
        .gid = gid_of(device, endpoint),
        .service = htobe64((uint64_t)id->port_space << 16 | ntohs(endpoint->port)),
    };
    memcpy(to, &address, sizeof address);
    return sizeof address;
}

static void write_path(const struct id *id, struct rdma_ucm_query_path_resp *out) {
    enum { EXACTLY = 2 << 6, REVERSIBLE = 0x80 };
    struct in6_addr source = gid_of(id->device, &id->here), destination = gid_of(id->peer_device, &id->there);
    struct ibv_path_record record = {
        .dlid = htobe16(id->peer_device->lid),
        .slid = htobe16(id->device->lid),
        .flowlabel_hoplimit = htobe32(id->device->ethernet ? HOP_LIMIT : 0),
        .tclass = id->type_of_service,
        .reversible_numpath = REVERSIBLE | 1,
        .pkey = 0xffff,
        .mtu = EXACTLY | id->mtu,
        .rate = EXACTLY | IBV_RATE_200_GBPS,
        .packetlifetime = EXACTLY | PACKET_LIFETIME,
    };
    memcpy(&record.sgid, &source, sizeof source);
    memcpy(&record.dgid, &destination, sizeof destination);
    out->num_paths = 1;
    out->path_data[0].flags = IB_PATH_GMP | IB_PATH_PRIMARY | IB_PATH_BIDIRECTIONAL;
    memcpy(out->path_data[0].path_rec, &record, sizeof record);
}

int query(struct cm_command *command) {
    const struct rdma_ucm_query *in = command->in;
    const struct id *id = command->id;
    struct rdma_ucm_query_addr_resp *out = command->out;
    if (in->option == RDMA_USER_CM_QUERY_PATH) {
        if (id->has_route) write_path(id, command->out);
        return 0;
    }
    if (in->option != RDMA_USER_CM_QUERY_ADDR && in->option != RDMA_USER_CM_QUERY_GID) return ENOSYS;
    bool gids = in->option == RDMA_USER_CM_QUERY_GID;
    out->src_size = gids ? write_gid(id, id->device, &id->here, &out->src_addr) : write_ip(&id->here, &out->src_addr);
    out->dst_size =
        gids ? write_gid(id, id->peer_device, &id->there, &out->dst_addr) : write_ip(&id->there, &out->dst_addr);
    // Without netlink librdmacm knows no device's index, and goes by the GUID.
    out->ibdev_index = UINT32_MAX;
    if (id->device) {
        out->node_guid = htobe64(id->device->guid);
        out->port_num = 1;
        out->pkey = 0xffff;
    }
    return 0;
}

int query_route(struct cm_command *command) {
    const struct id *id = command->id;
    struct rdma_ucm_query_route_resp *out = command->out;
    struct in6_addr source = gid_of(id->device, &id->here), destination = gid_of(id->peer_device, &id->there);
    write_ip(&id->here, &out->src_addr);
    write_ip(&id->there, &out->dst_addr);
    out->ibdev_index = UINT32_MAX;
    if (!id->device) return 0;
    out->node_guid = htobe64(id->device->guid);
    out->port_num = 1;
    out->num_paths = id->has_route;
    out->ib_route[0] = (struct ib_user_path_rec){
        .dlid = htobe16(id->peer_device ? id->peer_device->lid : 0),
        .slid = htobe16(id->device->lid),
        .mtu = id->mtu,
        .pkey = 0xffff,
        .traffic_class = id->type_of_service,
        .packet_life_time = PACKET_LIFETIME,
    };
    memcpy(out->ib_route[0].sgid, &source, sizeof source);
    memcpy(out->ib_route[0].dgid, &destination, sizeof destination);
    return 0;
}

struct ib_uverbs_ah_attr path_to_peer(const struct id *id) {
    struct ib_uverbs_ah_attr path = {.dlid = id->peer_device->lid, .is_global = id->device->ethernet, .port_num = 1};
    struct in6_addr destination = gid_of(id->peer_device, &id->there);
    if (!path.is_global) return path;
    memcpy(path.grh.dgid, &destination, sizeof destination);
    path.grh.sgid_index = gid_index(id->device, &id->here);
    path.grh.hop_limit = HOP_LIMIT;
    path.grh.traffic_class = id->type_of_service;
    return path;
}

static void connected_attributes(const struct id *id, struct ib_uverbs_qp_attr *out) {
    bool responder = id->qp_type == IBV_QPT_RC || id->qp_type == IBV_QPT_XRC_RECV;
    bool requester = id->qp_type == IBV_QPT_RC || id->qp_type == IBV_QPT_XRC_SEND;
    if (out->qp_state == IBV_QPS_INIT) {
        out->qp_attr_mask |= IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
        out->qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
        if (id->responder_resources) out->qp_access_flags |= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
    } else if (out->qp_state == IBV_QPS_RTR) {
        out->qp_attr_mask |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        if (responder) out->qp_attr_mask |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        out->ah_attr = path_to_peer(id);
        out->path_mtu = id->mtu;
        out->dest_qp_num = id->peer_qp;
        out->rq_psn = id->psn;
        out->max_dest_rd_atomic = id->responder_resources;
    } else {
        out->qp_attr_mask |= IBV_QP_SQ_PSN;
        if (requester || responder) out->qp_attr_mask |= IBV_QP_TIMEOUT;
        if (requester) out->qp_attr_mask |= IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
        out->sq_psn = id->peer_psn;
        out->timeout = id->ack_timeout;
        out->retry_cnt = id->retry_count;
        out->rnr_retry = id->rnr_retry_count;
        out->max_rd_atomic = id->initiator_depth;
    }
}

int init_qp_attr(struct cm_command *command) {
    const struct rdma_ucm_init_qp_attr *in = command->in;
    const struct id *id = command->id;
    struct ib_uverbs_qp_attr *out = command->out;
    if (!id->device) return EINVAL;
    *out = (struct ib_uverbs_qp_attr){.qp_attr_mask = IBV_QP_STATE, .qp_state = in->qp_state, .port_num = 1};
    // Before the handshake, the answer is the one for INIT whatever was asked.
    if (id->state < REQUEST_SENT || id->qp_type == IBV_QPT_UD) {
        out->qp_attr_mask |=
            IBV_QP_PKEY_INDEX | IBV_QP_PORT | (id->qp_type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
        out->qkey = DATAGRAM_QKEY;
        return 0;
    }
    if (in->qp_state < IBV_QPS_INIT || in->qp_state > IBV_QPS_RTS || id->state > ESTABLISHED) return EINVAL;
    if (id->state == REQUEST_SENT && in->qp_state != IBV_QPS_INIT) return EINVAL;
    connected_attributes(id, out);
    return 0;
}
