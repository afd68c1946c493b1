// What a device and its port say of themselves.
#include "uverbs.h"

static struct ib_uverbs_query_device_resp attributes(const struct device *device) {
    return (struct ib_uverbs_query_device_resp){
        .node_guid = htobe64(device->guid),
        .sys_image_guid = htobe64(device->guid),
        .max_mr_size = UINT64_MAX,
        .page_size_cap = ~UINT64_C(4095),
        .vendor_id = 0x02c9,
        .vendor_part_id = 4123,
        .device_cap_flags = IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_RC_RNR_NAK_GEN |
                            IBV_DEVICE_XRC | IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B |
                            IBV_DEVICE_MEM_MGT_EXTENSIONS,
        .max_qp = MAX_OBJECTS,
        .max_qp_wr = MAX_DEPTH,
        .max_sge = 30,
        .max_sge_rd = 30,
        .max_cq = MAX_OBJECTS,
        .max_cqe = MAX_CQ_ENTRIES - 1,
        .max_mr = MAX_OBJECTS,
        .max_mw = MAX_OBJECTS,
        .max_pd = MAX_OBJECTS,
        .max_ah = INT32_MAX,
        .max_qp_rd_atom = MAX_READS,
        .max_qp_init_rd_atom = MAX_READS,
        .max_res_rd_atom = MAX_READS * MAX_OBJECTS,
        .atomic_cap = IBV_ATOMIC_HCA,
        .max_mcast_grp = MAX_OBJECTS,
        .max_mcast_qp_attach = 240,
        .max_total_mcast_qp_attach = 240 * MAX_OBJECTS,
        .max_srq = MAX_OBJECTS,
        .max_srq_wr = MAX_DEPTH - 1,
        .max_srq_sge = MAX_RECV_ENTRY / 16 - 1,
        .max_pkeys = 1,
        .local_ca_ack_delay = 16,
        .phys_port_cnt = 1,
    };
}

int query_device(struct command *command) {
    // The plain response is the start of the extended one.
    struct ib_uverbs_ex_query_device_resp *out = command->out;
    struct mlx5_ib_query_device_resp *driver = command->driver_out;
    uint32_t all = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ |
                   IBV_ODP_SUPPORT_ATOMIC | IBV_ODP_SUPPORT_SRQ_RECV;
    out->base = attributes(command->context->device);
    out->response_length = sizeof *out;
    out->odp_caps.general_caps = IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT;
    out->odp_caps.per_transport_caps.rc_odp_caps = out->xrc_odp_caps = all;
    out->odp_caps.per_transport_caps.ud_odp_caps = IBV_ODP_SUPPORT_SEND;
    out->timestamp_mask = INT64_MAX;
    out->hca_core_clock = CLOCK_KILOHERTZ;
    out->device_cap_flags_ex = out->base.device_cap_flags;
    out->cq_moderation_caps.max_cq_moderation_count = UINT16_MAX;
    out->cq_moderation_caps.max_cq_moderation_period = MAX_MODERATION_PERIOD;
    driver->response_length = sizeof *driver;
    return 0;
}

int query_port(struct command *command) {
    const struct ib_uverbs_query_port *in = command->in;
    const struct device *device = command->context->device;
    enum { DISABLED = 3, LINK_UP = 5, FOUR_LANES = 2, HDR = 64 };
    bool active = device_is_active(device);
    if (in->port_num != 1) return EINVAL;
    *(struct ib_uverbs_query_port_resp *)command->out = (struct ib_uverbs_query_port_resp){
        .port_cap_flags = IBV_PORT_CM_SUP | (device->ethernet ? IBV_PORT_IP_BASED_GIDS : 0),
        .max_msg_sz = MAX_MESSAGE,
        .gid_tbl_len = GID_TABLE_LENGTH,
        .pkey_tbl_len = 1,
        .lid = device->lid,
        .sm_lid = device->ethernet ? 0 : 1,
        .state = active ? IBV_PORT_ACTIVE : IBV_PORT_DOWN,
        .phys_state = active ? LINK_UP : DISABLED,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = device->mtu,
        .active_width = FOUR_LANES,
        .active_speed = HDR,
        .link_layer = device->ethernet ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND,
        .flags = device->ethernet ? IBV_QPF_GRH_REQUIRED : 0,
    };
    return 0;
}
