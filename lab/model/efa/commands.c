// Which commands the driver has, and what it says of the device.
#include "efa.h"

uint32_t efa_capabilities(const struct device *device) {
    uint32_t all = EFA_HAS_READ | EFA_HAS_RNR_RETRY | EFA_HAS_NOTIFICATIONS | EFA_HAS_SOURCE_GID | EFA_HAS_WRITE;
    return all & ~device->efa.lacks;
}

size_t efa_describe_context(const struct device *device, void *out) {
    struct efa_context_response response = {
        .commands_with_driver_parts = 3, // query_device and create_ah
        .rings_per_cq = efa_rings_per_cq(device),
        .inline_size = EFA_MAX_INLINE,
        .max_send_ring_size = EFA_MAX_SEND_DEPTH * 64,
        .max_batch = EFA_MAX_BATCH,
        .min_send_depth = EFA_MIN_SEND_DEPTH,
    };
    memcpy(out, &response, sizeof response);
    return sizeof response;
}

static int efa_query_device(struct command *command) {
    const struct device *device = command->context->device;
    struct ib_uverbs_ex_query_device_resp *out = command->out;
    out->response_length = sizeof *out;
    out->base = (struct ib_uverbs_query_device_resp){
        .node_guid = htobe64(device->guid),
        .max_mr_size = UINT64_C(96) << 30,
        .page_size_cap = UINT32_MAX & ~4095u,
        .vendor_id = 0x1d0f,
        .vendor_part_id = device->efa.first_generation ? 0xefa0 : 0xefa1,
        .max_qp = EFA_MAX_QPS,
        .max_qp_wr = MIN(EFA_MAX_SEND_DEPTH, EFA_MAX_RECV_DEPTH),
        .max_sge = MIN(EFA_MAX_SEND_SGE, EFA_MAX_RECV_SGE),
        .max_sge_rd = 1,
        .max_cq = 2 * EFA_MAX_QPS,
        .max_cqe = EFA_MAX_CQ_ENTRIES,
        .max_mr = EFA_MAX_REGIONS,
        .max_pd = EFA_MAX_QPS,
        .max_ah = 8192,
        .max_pkeys = 1,
        .phys_port_cnt = 1,
    };
    *(struct efa_device_response *)command->driver_out = (struct efa_device_response){
        .max_send_depth = EFA_MAX_SEND_DEPTH,
        .max_recv_depth = EFA_MAX_RECV_DEPTH,
        .max_send_sge = EFA_MAX_SEND_SGE,
        .max_recv_sge = EFA_MAX_RECV_SGE,
        .max_rdma_size = efa_capabilities(device) & (EFA_HAS_READ | EFA_HAS_WRITE) ? EFA_MAX_RDMA : 0,
        .capabilities = efa_capabilities(device),
    };
    return 0;
}

// The driver does not ask the card: the port is always active.
static int efa_query_port(struct command *command) {
    const struct ib_uverbs_query_port *in = command->in;
    enum { LINK_UP = 5, FOUR_LANES = 2, EDR = 32 };
    if (in->port_num != 1) return EINVAL;
    *(struct ib_uverbs_query_port_resp *)command->out = (struct ib_uverbs_query_port_resp){
        .max_msg_sz = EFA_MAX_SEND,
        .gid_tbl_len = 1,
        .pkey_tbl_len = 1,
        .lmc = 1,
        .max_vl_num = 1,
        .state = IBV_PORT_ACTIVE,
        .phys_state = LINK_UP,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = IBV_MTU_4096,
        .active_width = FOUR_LANES,
        .active_speed = EDR,
        .link_layer = IBV_LINK_LAYER_UNSPECIFIED,
    };
    return 0;
}

static int efa_alloc_pd(struct command *command) {
    int error = alloc_pd(command);
    const struct ib_uverbs_alloc_pd_resp *out = command->out;
    *(struct efa_number_response *)command->driver_out = (struct efa_number_response){.number = out->pd_handle};
    return error;
}

int efa_check_region(const struct device *device, uint32_t access) {
    uint32_t has = efa_capabilities(device), allowed = IBV_ACCESS_LOCAL_WRITE | IB_UVERBS_ACCESS_OPTIONAL_RANGE;
    if (has & EFA_HAS_READ) allowed |= IBV_ACCESS_REMOTE_READ;
    if (has & EFA_HAS_WRITE) allowed |= IBV_ACCESS_REMOTE_WRITE;
    return access & ~allowed ? EOPNOTSUPP : device->keys.count == EFA_MAX_REGIONS ? ENOMEM : 0;
}

#define OWN(name) {#name, efa_##name}
#define COMMON(name) {#name, name}

int efa_carry_out(const char *name, struct command *command) {
    static const struct {
        const char *name;
        int (*carry_out)(struct command *command);
    } commands[] = {
        OWN(query_device), OWN(query_port),    OWN(alloc_pd),  COMMON(dealloc_pd), OWN(create_ah),
        COMMON(destroy_ah), COMMON(reg_mr),    COMMON(dereg_mr), OWN(create_cq),   COMMON(destroy_cq),
        OWN(create_qp),    COMMON(destroy_qp), OWN(modify_qp), OWN(query_qp),      COMMON(create_comp_channel),
    };
    for (size_t at = 0; at < COUNT(commands); at++) {
        if (strcmp(commands[at].name, name) == 0) return commands[at].carry_out(command);
    }
    return EOPNOTSUPP;
}
