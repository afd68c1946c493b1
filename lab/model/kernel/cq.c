// Completion queues.
#include "../card/card.h"
#include "uverbs.h"

void cq_forget(struct cq *cq) {
    if (cq->channel) {
        file_purge(cq->channel, cq, NULL);
        file_release(cq->channel);
    }
    table_remove(&cq->object.context->device->cqs, cq->number);
}

static void release(struct object *object) {
    struct cq *cq = (struct cq *)object;
    cq_forget(cq);
    doorbell_unwatch(&cq->doorbell);
}

bool find_channel(const struct command *command, int fd, struct file **channel) {
    *channel = fd < 0 ? NULL : file_of(command->caller, fd);
    return fd < 0 || (*channel && (*channel)->node == NODE_EVENTS && (*channel)->context == command->context);
}

struct ib_uverbs_ex_create_cq extended_create_cq(const struct command *command) {
    const struct ib_uverbs_create_cq *plain = command->in;
    if (command->extended) return *(const struct ib_uverbs_ex_create_cq *)command->in;
    return (struct ib_uverbs_ex_create_cq){
        .user_handle = plain->user_handle,
        .cqe = plain->cqe,
        .comp_vector = plain->comp_vector,
        .comp_channel = plain->comp_channel,
    };
}

int create_cq(struct command *command) {
    const struct ib_uverbs_ex_create_cq in = extended_create_cq(command);
    const struct mlx5_ib_create_cq *driver = command->driver_in;
    struct ib_uverbs_ex_create_cq_resp *out = command->out;
    struct context *context = command->context;
    struct file *channel;
    if (!find_channel(command, in.comp_channel, &channel)) return EBADF;
    if (in.cqe >= MAX_CQ_ENTRIES || in.comp_vector >= COMPLETION_VECTORS) return EINVAL;
    if (driver->cqe_size != 64 && driver->cqe_size != 128) return EINVAL;
    if (driver->cqe_comp_en) return EOPNOTSUPP;

    struct cq *cq = NEW(struct cq, .object.user_handle = in.user_handle, .ring = driver->buf_addr,
                        .entries = power_of_two_from(in.cqe + 1), .entry_size = driver->cqe_size,
                        .doorbell = doorbell_watch(context->process, driver->db_addr),
                        .channel = channel ? file_hold(channel) : NULL,
                        .ignores_overrun = in.flags & IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN);
    cq->number = table_add(&context->device->cqs, cq);
    out->base.cq_handle = object_add(context, cq, KIND_CQ, release);
    out->base.cqe = cq->entries - 1;
    out->response_length = sizeof *out;
    ((struct mlx5_ib_create_cq_resp *)command->driver_out)->cqn = cq->number;
    cq_start(cq);
    return 0;
}

int resize_cq(struct command *command) {
    const struct ib_uverbs_resize_cq *in = command->in;
    const struct mlx5_ib_resize_cq *driver = command->driver_in;
    struct ib_uverbs_resize_cq_resp *out = command->out;
    struct cq *cq = object_get(command->context, in->cq_handle, KIND_CQ);
    if (!cq || in->cqe < 1 || in->cqe >= MAX_CQ_ENTRIES || driver->cqe_size != cq->entry_size) return EINVAL;
    if (!cq_move(cq, driver->buf_addr, power_of_two_from(in->cqe + 1))) return EINVAL;
    out->cqe = cq->entries - 1;
    return 0;
}

int modify_cq(struct command *command) {
    const struct ib_uverbs_ex_modify_cq *in = command->in;
    struct cq *cq = object_get(command->context, in->cq_handle, KIND_CQ);
    if (in->attr_mask != IBV_CQ_ATTR_MODERATE) return in->attr_mask ? EOPNOTSUPP : EINVAL;
    if (!cq || in->attr.cq_period > MAX_MODERATION_PERIOD) return EINVAL;
    cq->moderation = in->attr;
    return 0;
}

int destroy_cq(struct command *command) {
    const struct ib_uverbs_destroy_cq *in = command->in;
    struct ib_uverbs_destroy_cq_resp *out = command->out;
    const struct cq *cq = object_get(command->context, in->cq_handle, KIND_CQ);
    if (cq) out->comp_events_reported = cq->events_reported;
    return object_destroy(command->context, in->cq_handle, KIND_CQ, &out->async_events_reported);
}
