// The driver's commands on completion queues and queue pairs.
#include <unistd.h>

#include "efa.h"

static void release_cq(struct object *object) {
    struct efa_cq *cq = (struct efa_cq *)object;
    cq_forget(&cq->cq);
    efa_memory_destroy(&cq->memory);
}

int efa_create_cq(struct command *command) {
    const struct ib_uverbs_ex_create_cq in = extended_create_cq(command);
    const struct efa_cq_command *driver = command->driver_in;
    struct ib_uverbs_ex_create_cq_resp *out = command->out;
    struct context *context = command->context;
    struct file *channel;
    if (!find_channel(command, in.comp_channel, &channel)) return EBADF;
    if (in.flags) return EOPNOTSUPP;
    if (in.cqe < 1 || in.cqe > EFA_MAX_CQ_ENTRIES || !powerof2(in.cqe) || in.comp_vector >= COMPLETION_VECTORS)
        return EINVAL;
    // Older providers leave out the second half of an entry.
    if (driver->entry_size != 16 && driver->entry_size != 32) return EINVAL;
    if (driver->comp_mask || driver->rings != efa_rings_per_cq(context->device)) return EINVAL;

    size_t size = roundup(in.cqe * driver->entry_size * driver->rings, getpagesize());
    struct efa_cq *cq = NEW(struct efa_cq, .memory = efa_memory_create(LARGEST_PAGE + size), .rings = driver->rings,
                            .with_source_gid = driver->flags & EFA_CQ_WITH_SOURCE_GID,
                            .cq = {.object.user_handle = in.user_handle,
                                   .entries = in.cqe,
                                   .entry_size = driver->entry_size,
                                   .channel = channel ? file_hold(channel) : NULL});
    cq->cq.number = table_add(&context->device->cqs, cq);
    out->base.cq_handle = object_add(context, cq, KIND_CQ, release_cq);
    out->base.cqe = in.cqe;
    out->response_length = sizeof *out;
    *(struct efa_cq_response *)command->driver_out = (struct efa_cq_response){
        .has_doorbell = !!(efa_capabilities(context->device) & EFA_HAS_NOTIFICATIONS),
        .rings_key = cq->memory.key + LARGEST_PAGE,
        .rings_size = size,
        .number = cq->cq.number,
        .doorbell_key = cq->memory.key,
    };
    return 0;
}

static void count_users(struct qp *qp, int change) {
    qp->pd->users += change;
    qp->send_cq->object.users += change;
    qp->recv_cq->object.users += change;
}

// The provider forgets the queue pair at once, so these flushes are entries that it can no longer read.
static void release_qp(struct object *object) {
    struct efa_qp *qp = (struct efa_qp *)object;
    struct device *device = qp->qp.device;
    if (device->efa.flushes != FLUSH_NEVER && !device->failed) efa_flush(qp);
    efa_requests_forget(qp);
    efa_memory_destroy(&qp->memory);
    count_users(&qp->qp, -1);
    table_remove(&device->qps, qp->qp.number);
}

static int check_qp(const struct ib_uverbs_ex_create_qp *in, const struct efa_qp_command *driver) {
    if (in->max_send_wr > EFA_MAX_SEND_DEPTH || in->max_recv_wr > EFA_MAX_RECV_DEPTH ||
        in->max_send_sge > EFA_MAX_SEND_SGE || in->max_recv_sge > EFA_MAX_RECV_SGE ||
        in->max_inline_data > EFA_MAX_INLINE) {
        return EINVAL;
    }
    bool is_srd = in->qp_type == IBV_QPT_DRIVER && driver->driver_type == 0;
    if ((!is_srd && in->qp_type != IBV_QPT_UD) || in->is_srq || in->create_flags || driver->flags) return EOPNOTSUPP;
    bool send_ring_fits = driver->send_ring_size == 64 * in->max_send_wr || driver->send_ring_size == 128 * in->max_send_wr;
    if (driver->comp_mask || in->max_send_wr < EFA_MIN_SEND_DEPTH || !powerof2(in->max_send_wr) || !send_ring_fits)
        return EINVAL;
    return powerof2(driver->recv_ring_size) && driver->recv_ring_size <= 16 * EFA_MAX_RECV_DEPTH ? 0 : EINVAL;
}

int efa_create_qp(struct command *command) {
    const struct ib_uverbs_ex_create_qp in = extended_create_qp(command);
    const struct efa_qp_command *driver = command->driver_in;
    struct context *context = command->context;
    struct qp common = {
        .object.user_handle = in.user_handle,
        .device = context->device,
        .type = in.qp_type,
        .pd = object_get(context, in.pd_handle, KIND_PD),
        .send_cq = object_get(context, in.send_cq_handle, KIND_CQ),
        .recv_cq = object_get(context, in.recv_cq_handle, KIND_CQ),
        .attr = {.max_send_wr = in.max_send_wr,
                 .max_recv_wr = in.max_recv_wr,
                 .max_send_sge = in.max_send_sge,
                 .max_recv_sge = in.max_recv_sge,
                 .max_inline_data = in.max_inline_data,
                 .port_num = 1,
                 .rnr_retry = EFA_RETRY_FOR_EVER},
    };
    int error = common.pd && common.send_cq && common.recv_cq ? check_qp(&in, driver) : EINVAL;
    if (error) return error;
    if (context->device->qps.count == EFA_MAX_QPS) return ENOMEM;

    size_t send_at = 2 * LARGEST_PAGE, recv_at = send_at + roundup(driver->send_ring_size, LARGEST_PAGE);
    size_t recv_size = roundup(driver->recv_ring_size, getpagesize());
    struct efa_memory memory = efa_memory_create(recv_at + recv_size);
    struct efa_qp *qp =
        NEW(struct efa_qp, .qp = common, .memory = memory, .send_entries = in.max_send_wr,
            .send_entry_size = driver->send_ring_size / in.max_send_wr, .send_ring = memory.bytes + send_at,
            .recv_entries = driver->recv_ring_size / sizeof(struct efa_recv_entry),
            .recv_ring = (struct efa_recv_entry *)(memory.bytes + recv_at));
    qp->qp.number = table_add(&context->device->qps, qp);
    count_users(&qp->qp, 1);
    answer_create_qp(command, &in, object_add(context, qp, KIND_QP, release_qp), qp->qp.number);
    *(struct efa_qp_response *)command->driver_out = (struct efa_qp_response){
        .send_doorbell_key = memory.key + EFA_SEND_DOORBELL,
        .recv_doorbell_key = memory.key + EFA_RECV_DOORBELL,
        .send_ring_key = memory.key + send_at,
        .recv_ring_key = memory.key + recv_at,
        .recv_ring_size = recv_size,
        .recv_cq_ring = ((struct efa_cq *)common.recv_cq)->rings - 1,
    };
    return 0;
}

enum { CHANGEABLE = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY | IBV_QP_SQ_PSN | IBV_QP_RNR_RETRY };

// SRD has the states of UD, and may take a count of retries on its way to RTS.
int efa_modify_qp(struct command *command) {
    const struct ib_uverbs_modify_qp *in = command->in;
    struct efa_qp *qp = object_get(command->context, in->qp_handle, KIND_QP);
    if (!qp) return EINVAL;
    uint32_t mask = in->attr_mask;
    enum ibv_qp_state to = mask & IBV_QP_STATE ? in->qp_state : qp->qp.state;
    if (mask & ~(CHANGEABLE | IBV_QP_CUR_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY)) return EOPNOTSUPP;
    bool takes_retries = qp->qp.type == IBV_QPT_DRIVER && qp->qp.state == IBV_QPS_RTR && to == IBV_QPS_RTS;
    if (!is_transition(IBV_QPT_UD, qp->qp.state, to, takes_retries ? mask & ~IBV_QP_RNR_RETRY : mask)) return EINVAL;
    if (mask & IBV_QP_QKEY && in->qkey >> 31) return EPERM;
    if (mask & IBV_QP_PORT && in->port_num != 1) return EINVAL;
    if (mask & IBV_QP_PKEY_INDEX && in->pkey_index) return EOPNOTSUPP;
    if (mask & IBV_QP_RNR_RETRY && !(efa_capabilities(qp->qp.device) & EFA_HAS_RNR_RETRY)) return EINVAL;

    if (mask & IBV_QP_QKEY) qp->qp.attr.qkey = in->qkey;
    if (mask & IBV_QP_SQ_PSN) qp->qp.attr.sq_psn = in->sq_psn & 0xffffff;
    if (mask & IBV_QP_RNR_RETRY) qp->qp.attr.rnr_retry = in->rnr_retry;
    if (to == IBV_QPS_RESET) {
        efa_requests_forget(qp);
        qp->fetched = qp->taken = 0;
        memset(qp->memory.bytes + EFA_SEND_DOORBELL, 0, sizeof(uint32_t));
        memset(qp->memory.bytes + EFA_RECV_DOORBELL, 0, sizeof(uint32_t));
    }
    qp->qp.state = to;
    return 0;
}

int efa_query_qp(struct command *command) {
    const struct ib_uverbs_query_qp *in = command->in;
    struct ib_uverbs_query_qp_resp *out = command->out;
    const struct qp *qp = object_get(command->context, in->qp_handle, KIND_QP);
    if (!qp) return EINVAL;
    if (in->attr_mask & ~(CHANGEABLE | IBV_QP_CAP)) return EOPNOTSUPP;
    *out = qp->attr;
    out->qp_state = qp->state;
    return 0;
}
