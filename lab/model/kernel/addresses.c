// Address handles, and the checks of any destination.
#include "../card/card.h"
#include "uverbs.h"

int check_destination(const struct device *device, const struct ib_uverbs_qp_dest *destination) {
    if (destination->port_num != 1) return EINVAL;
    if (!destination->is_global) return device->ethernet ? EINVAL : 0;
    if (destination->sgid_index >= device->gid_count) return EINVAL;
    if (!device->ethernet || is_multicast(destination->dgid)) return 0;
    if (is_ipv4(destination->dgid) != is_ipv4(&device->gids[destination->sgid_index].gid)) return EINVAL;
    // On Ethernet the kernel asks for the neighbour's MAC address now.
    return device_with_gid(device, destination->dgid) ? 0 : ETIMEDOUT;
}

// The provider writes the address into each entry, so the handle holds nothing.
struct ah {
    struct object object;
    struct object *pd;
};

static void release(struct object *object) { ((struct ah *)object)->pd->users--; }

int create_ah(struct command *command) {
    const struct ib_uverbs_create_ah *in = command->in;
    struct ib_uverbs_create_ah_resp *out = command->out;
    struct object *pd = object_get(command->context, in->pd_handle, KIND_PD);
    struct ib_uverbs_qp_dest destination = {
        .sgid_index = in->attr.grh.sgid_index,
        .is_global = in->attr.is_global,
        .port_num = in->attr.port_num,
    };
    memcpy(destination.dgid, in->attr.grh.dgid, sizeof destination.dgid);
    int error = pd ? check_destination(command->context->device, &destination) : EINVAL;
    if (error) return error;
    pd->users++;
    out->ah_handle = object_add(command->context, NEW(struct ah, .pd = pd), KIND_AH, release);
    return 0;
}

int destroy_ah(struct command *command) {
    const struct ib_uverbs_destroy_ah *in = command->in;
    return object_destroy(command->context, in->ah_handle, KIND_AH, NULL);
}
