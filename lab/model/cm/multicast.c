// Joining multicast groups. librdmacm then attaches the queue pair through uverbs.
#include "cm.h"

struct membership {
    uint32_t handle, events_reported;
    struct id *id;
};

static struct table memberships;

// On Ethernet a group's address is its GID. InfiniBand's GID is made of IPoIB's prefix and the address's low bits.
static struct ib_uverbs_ah_attr path_to_group(const struct id *id, const struct endpoint *group) {
    const struct device *device = id->device;
    struct ib_uverbs_ah_attr path = {.grh.hop_limit = HOP_LIMIT, .is_global = 1, .port_num = 1};
    memcpy(path.grh.dgid, &group->ip, sizeof group->ip);
    if (device->ethernet) {
        path.grh.sgid_index = gid_index(device, &id->here);
        return path;
    }
    memcpy(path.grh.dgid, (uint8_t[]){0xff, 0x12, group->family == AF_INET ? 0x40 : 0x60, 0x1b, 0xff, 0xff, 0, 1}, 8);
    if (group->family == AF_INET) {
        memset(&path.grh.dgid[8], 0, 4);
        path.grh.dgid[12] &= 0x0f;
    }
    path.dlid = 0xc000 | path.grh.dgid[15];
    return path;
}

static int join(struct cm_command *command, struct endpoint group, uint64_t user_handle) {
    struct id *id = command->id;
    if (!is_multicast(&group.ip)) return EINVAL;
    if (!id->device || id->qp_type != IBV_QPT_UD || (id->state != BOUND && id->state != ADDRESS_RESOLVED))
        return EINVAL;
    struct membership *membership = NEW(struct membership, .id = id);
    membership->handle = table_add(&memberships, membership);
    ((struct rdma_ucm_create_id_resp *)command->out)->id = membership->handle;
    struct rdma_ucm_event_resp event = {
        .uid = user_handle,
        .id = membership->handle,
        .event = EVENT_MULTICAST_JOIN,
        .param.ud = {.qp_num = 0xffffff, .qkey = DATAGRAM_QKEY, .ah_attr = path_to_group(id, &group)},
    };
    file_push(id->file, membership, &membership->events_reported, &event, sizeof event);
    return 0;
}

int join_group(struct cm_command *command) {
    const struct rdma_ucm_join_mcast *in = command->in;
    return in->join_flags < RDMA_MC_JOIN_FLAG_RESERVED ? join(command, endpoint_from(&in->addr), in->uid) : EINVAL;
}

int join_ip_group(struct cm_command *command) {
    const struct rdma_ucm_join_ip_mcast *in = command->in;
    return join(command, endpoint_from(&in->addr), in->uid);
}

static void leave(struct membership *membership) {
    // The event counts as the identifier's too.
    membership->id->events_reported += membership->events_reported;
    file_purge(membership->id->file, membership, NULL);
    table_remove(&memberships, membership->handle);
    free(membership);
}

int leave_group(struct cm_command *command) {
    const struct rdma_ucm_destroy_id *in = command->in;
    struct membership *membership = table_get(&memberships, in->id);
    if (!membership) return ENOENT;
    if (membership->id->file != command->caller->file) return EINVAL;
    ((struct rdma_ucm_destroy_id_resp *)command->out)->events_reported = membership->events_reported;
    leave(membership);
    return 0;
}

void groups_leave_all(struct id *id) {
    FOR_EACH(struct membership, membership, &memberships) {
        if (membership->id == id) leave(membership);
    }
}

uint32_t groups_migrate(const struct id *id, struct file *to) {
    uint32_t reported = 0;
    FOR_EACH(struct membership, membership, &memberships) {
        if (membership->id != id) continue;
        file_purge(id->file, membership, to);
        reported += membership->events_reported;
    }
    return reported;
}
