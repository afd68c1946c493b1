// Address handles. The card keeps them in a table, and work requests and completions name them by number.
#include "efa.h"

struct efa_ah {
    struct object object;
    struct efa_address *address;
};

struct efa_address *efa_address_of(const struct object *pd, const struct device *peer) {
    FOR_EACH(struct efa_address, address, &pd->context->device->efa.addresses) {
        if (address->pd == pd && address->peer == peer) return address;
    }
    return NULL;
}

// The requests that still use the address are flushed.
static void release(struct object *object) {
    struct efa_address *address = ((struct efa_ah *)object)->address;
    struct device *device = object->context->device;
    address->pd->users--;
    if (--address->handles) return;
    FOR_EACH(struct efa_qp, qp, &device->qps) {
        for (struct efa_request *request = qp->requests; request; request = request->next) {
            if (request->entry.ah == address->number) efa_request_end(request, EFA_FLUSHED);
        }
    }
    table_remove(&device->efa.addresses, address->number);
    free(address);
}

// Only the GID counts, and the kernel passes it on only with a routing header.
int efa_create_ah(struct command *command) {
    const struct ib_uverbs_create_ah *in = command->in;
    struct ib_uverbs_create_ah_resp *out = command->out;
    struct device *device = command->context->device, *peer = device_with_gid(device, in->attr.grh.dgid);
    struct object *pd = object_get(command->context, in->pd_handle, KIND_PD);
    if (!pd || in->attr.port_num != 1 || !in->attr.is_global || in->attr.grh.sgid_index != 0 || !peer) return EINVAL;
    struct efa_address *address = efa_address_of(pd, peer);
    if (!address) {
        address = NEW(struct efa_address, .pd = pd, .peer = peer);
        address->number = table_add(&device->efa.addresses, address);
    }
    address->handles++;
    pd->users++;
    out->ah_handle = object_add(command->context, NEW(struct efa_ah, .address = address), KIND_AH, release);
    ((struct efa_number_response *)command->driver_out)->number = address->number;
    return 0;
}
