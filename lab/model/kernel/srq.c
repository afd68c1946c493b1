// Shared receive queues.
#include "../card/card.h"
#include "uverbs.h"

static void count_users(struct srq *srq, int change) {
    srq->pd->users += change;
    if (!srq->xrcd) return;
    srq->xrcd->object.users += change;
    srq->cq->object.users += change;
}

static void release(struct object *object) {
    struct srq *srq = (struct srq *)object;
    struct device *device = object->context->device;
    // An XRC receiver does not keep the queue that it is filling.
    FOR_EACH(struct qp, qp, &device->qps) {
        if (qp->receive.srq == srq) qp->receive = (struct receive){0};
    }
    count_users(srq, -1);
    doorbell_unwatch(&srq->doorbell);
    table_remove(&device->srqs, srq->number);
}

static int create(struct command *command, const struct ib_uverbs_create_xsrq *in) {
    const struct mlx5_ib_create_srq *driver = command->driver_in;
    struct context *context = command->context;
    bool xrc = in->srq_type == IBV_SRQT_XRC;
    struct object *pd = object_get(context, in->pd_handle, KIND_PD);
    struct xrcd *xrcd = xrc ? object_get(context, in->xrcd_handle, KIND_XRCD) : NULL;
    struct cq *cq = xrc ? object_get(context, in->cq_handle, KIND_CQ) : NULL;
    if (!xrc && in->srq_type != IBV_SRQT_BASIC) return EOPNOTSUPP;
    if (!pd || (xrc && (!xrcd || !cq)) || in->max_wr >= MAX_DEPTH || in->max_sge >= MAX_RECV_ENTRY / 16) return EINVAL;

    // An entry is the link to the next one, and then the segments.
    uint32_t entry_size = power_of_two_from(16 * MAX(1 + in->max_sge, 2));
    struct receives ring = {driver->buf_addr, power_of_two_from(in->max_wr + 1), .shift = __builtin_ctz(entry_size)};
    struct srq *srq = NEW(struct srq, .object.user_handle = in->user_handle, .user_index = driver->uidx,
                          .max_sge = in->max_sge, .pd = pd, .xrcd = xrcd, .cq = cq, .receives = ring,
                          .doorbell = doorbell_watch(context->process, driver->db_addr));
    srq->number = table_add(&context->device->srqs, srq);
    count_users(srq, 1);
    *(struct ib_uverbs_create_srq_resp *)command->out = (struct ib_uverbs_create_srq_resp){
        object_add(context, srq, KIND_SRQ, release), ring.entries - 1, in->max_sge, xrc ? srq->number : 0};
    ((struct mlx5_ib_create_srq_resp *)command->driver_out)->srqn = srq->number;
    return 0;
}

int create_xsrq(struct command *command) { return create(command, command->in); }

int create_srq(struct command *command) {
    const struct ib_uverbs_create_srq *in = command->in;
    struct ib_uverbs_create_xsrq extended = {
        .user_handle = in->user_handle,
        .srq_type = IBV_SRQT_BASIC,
        .pd_handle = in->pd_handle,
        .max_wr = in->max_wr,
        .max_sge = in->max_sge,
    };
    return create(command, &extended);
}

// The driver cannot resize one.
int modify_srq(struct command *command) {
    const struct ib_uverbs_modify_srq *in = command->in;
    struct srq *srq = object_get(command->context, in->srq_handle, KIND_SRQ);
    if (!srq || in->attr_mask & IBV_SRQ_MAX_WR) return EINVAL;
    if (!(in->attr_mask & IBV_SRQ_LIMIT)) return 0;
    if (in->srq_limit >= srq->receives.entries) return EINVAL;
    srq->limit = in->srq_limit;
    return 0;
}

int query_srq(struct command *command) {
    const struct ib_uverbs_query_srq *in = command->in;
    const struct srq *srq = object_get(command->context, in->srq_handle, KIND_SRQ);
    if (!srq) return EINVAL;
    *(struct ib_uverbs_query_srq_resp *)command->out = (struct ib_uverbs_query_srq_resp){
        .max_wr = srq->receives.entries - 1, .max_sge = srq->max_sge, .srq_limit = srq->limit};
    return 0;
}

int destroy_srq(struct command *command) {
    const struct ib_uverbs_destroy_srq *in = command->in;
    struct ib_uverbs_destroy_srq_resp *out = command->out;
    return object_destroy(command->context, in->srq_handle, KIND_SRQ, &out->events_reported);
}
