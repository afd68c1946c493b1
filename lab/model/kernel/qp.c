// Creating and destroying queue pairs, and their multicast groups.
#include "../card/card.h"
#include "../cm/cm.h"
#include "uverbs.h"

static void count_users(struct qp *qp, int change) {
    struct object *used[] = {qp->pd, (struct object *)qp->send_cq, (struct object *)qp->recv_cq,
                             (struct object *)qp->srq};
    for (size_t at = 0; at < COUNT(used); at++) {
        if (used[at]) used[at]->users += change;
    }
}

static void detach(struct attachment *attachment) {
    table_remove(&attachment->qp->device->attachments, attachment->number);
    attachment->qp->object.users--;
    free(attachment);
}

// Nothing is flushed: what the queue pair has not completed by now, it never will.
static void release(struct object *object) {
    struct qp *qp = (struct qp *)object;
    FOR_EACH(struct attachment, attachment, &qp->device->attachments) {
        if (attachment->qp == qp) detach(attachment);
    }
    if (qp->doorbell.page) doorbell_unwatch(&qp->doorbell);
    count_users(qp, -1);
    table_remove(&qp->device->qps, qp->number);
}

// An XRC receiver lasts until the last of those who have opened it lets go.
static void release_opened(struct object *object) {
    struct opened_qp *opened = (struct opened_qp *)object;
    opened->xrcd->object.users--;
    if (--opened->qp->object.users) return;
    release(&opened->qp->object);
    free(opened->qp);
}

static uint32_t add_opened(struct qp *qp, struct xrcd *xrcd) {
    qp->object.users++;
    xrcd->object.users++;
    return object_add(xrcd->object.context, NEW(struct opened_qp, .qp = qp, .xrcd = xrcd), KIND_OPENED_QP,
                      release_opened);
}

struct qp *qp_get(const struct context *context, uint32_t handle) {
    const struct opened_qp *opened = object_get(context, handle, KIND_OPENED_QP);
    return opened ? opened->qp : object_get(context, handle, KIND_QP);
}

static int find_parents(struct qp *qp, const struct context *context, const struct ib_uverbs_ex_create_qp *in) {
    qp->pd = object_get(context, in->pd_handle, KIND_PD);
    qp->send_cq = object_get(context, in->send_cq_handle, KIND_CQ);
    if (!qp->pd || !qp->send_cq) return EINVAL;
    if (qp->type == IBV_QPT_XRC_SEND) return 0;
    qp->recv_cq = object_get(context, in->recv_cq_handle, KIND_CQ);
    qp->srq = in->is_srq ? object_get(context, in->srq_handle, KIND_SRQ) : NULL;
    return !qp->recv_cq || (in->is_srq && (!qp->srq || qp->srq->xrcd)) ? EINVAL : 0;
}

// The provider's buffer holds the receive ring and then the send ring.
static int find_rings(struct qp *qp, const struct ib_uverbs_ex_create_qp *in, const struct mlx5_ib_create_qp *driver) {
    if (!powerof2(driver->sq_wqe_count) || driver->sq_wqe_count > MAX_DEPTH) return EINVAL;
    if (!powerof2(driver->rq_wqe_count) || driver->rq_wqe_count > MAX_DEPTH) return EINVAL;
    if (driver->rq_wqe_count && (driver->rq_wqe_shift < 4 || driver->rq_wqe_shift > 9)) return EINVAL;
    qp->receives =
        (struct receives){.ring = driver->buf_addr, .entries = driver->rq_wqe_count, .shift = driver->rq_wqe_shift};
    qp->send_ring = driver->buf_addr + (driver->rq_wqe_count << driver->rq_wqe_shift);
    qp->send_blocks = driver->sq_wqe_count;
    qp->user_index = driver->uidx;
    qp->has_signatures = driver->flags & MLX5_QP_FLAG_SIGNATURE;
    if (driver->flags & MLX5_QP_FLAG_SCATTER_CQE) {
        qp->scatters_receives = qp->type == IBV_QPT_RC || qp->type == IBV_QPT_UC;
        qp->scatters_reads =
            qp->type == IBV_QPT_RC && (in->sq_sig_all || driver->flags & MLX5_QP_FLAG_ALLOW_SCATTER_CQE);
    }
    return 0;
}

struct ib_uverbs_ex_create_qp extended_create_qp(const struct command *command) {
    struct ib_uverbs_ex_create_qp in = {0};
    if (command->extended) return *(const struct ib_uverbs_ex_create_qp *)command->in;
    // The plain form is the address of its response, and then the start of the extended one.
    memcpy(&in, (const char *)command->in + sizeof(uint64_t), sizeof(struct ib_uverbs_create_qp) - sizeof(uint64_t));
    return in;
}

// A number is used again at once, unless rdma_cm would then take the new queue pair for its stale predecessor.
static uint32_t take_number(struct qp *qp) {
    uint32_t number = table_add(&qp->device->qps, qp);
    if (!id_with_peer(qp->device, number)) return number;
    uint32_t later = take_number(qp);
    table_remove(&qp->device->qps, number);
    return later;
}

void answer_create_qp(struct command *command, const struct ib_uverbs_ex_create_qp *in, uint32_t handle,
                      uint32_t number) {
    struct ib_uverbs_ex_create_qp_resp *out = command->out;
    out->base = (struct ib_uverbs_create_qp_resp){
        .qp_handle = handle,
        .qpn = number,
        .max_send_wr = in->max_send_wr,
        .max_recv_wr = in->max_recv_wr,
        .max_send_sge = in->max_send_sge,
        .max_recv_sge = in->max_recv_sge,
        .max_inline_data = in->max_inline_data,
    };
    out->response_length = sizeof *out;
}

int create_qp(struct command *command) {
    const struct ib_uverbs_ex_create_qp in = extended_create_qp(command);
    const struct mlx5_ib_create_qp *driver = command->driver_in;
    struct context *context = command->context;
    bool is_receiver = in.qp_type == IBV_QPT_XRC_RECV;
    bool known =
        is_receiver || in.qp_type == IBV_QPT_XRC_SEND || (in.qp_type >= IBV_QPT_RC && in.qp_type <= IBV_QPT_UD);
    if (!known || in.comp_mask || in.create_flags & ~IBV_QP_CREATE_BLOCK_SELF_MCAST_LB) return EOPNOTSUPP;
    if (context->device->qps.count == MAX_OBJECTS) return ENOMEM;

    struct xrcd *xrcd = object_get(context, in.pd_handle, KIND_XRCD);
    struct qp *qp = NEW(
        struct qp, .object.user_handle = in.user_handle, .device = context->device, .type = in.qp_type,
        .blocks_own_multicast = in.create_flags, .ece = driver->ece_options,
        .attr = {.max_recv_wr = driver->rq_wqe_count, .max_recv_sge = in.max_recv_sge, .sq_sig_all = in.sq_sig_all});
    int error = is_receiver ? (xrcd ? 0 : EINVAL) : find_parents(qp, context, &in) ?: find_rings(qp, &in, driver);
    if (error) {
        free(qp);
        return error;
    }
    qp->number = take_number(qp);
    count_users(qp, 1);
    if (is_receiver) qp->domain = xrcd->domain;
    else qp->doorbell = doorbell_watch(context->process, driver->db_addr);

    answer_create_qp(command, &in, is_receiver ? add_opened(qp, xrcd) : object_add(context, qp, KIND_QP, release),
                     qp->number);
    ((struct mlx5_ib_create_qp_resp *)command->driver_out)->ece_options = qp->ece;
    // Only a provider that got its doorbell registers with the context reads this. The first takes no copies of entries.
    ((struct mlx5_ib_create_qp_resp *)command->driver_out)->bfreg_index = 1;
    return 0;
}

int open_qp(struct command *command) {
    const struct ib_uverbs_open_qp *in = command->in;
    struct ib_uverbs_create_qp_resp *out = command->out;
    struct xrcd *xrcd = object_get(command->context, in->pd_handle, KIND_XRCD);
    struct qp *qp = table_get(&command->context->device->qps, in->qpn);
    if (in->qp_type != IBV_QPT_XRC_RECV || !xrcd || !qp || qp->domain != xrcd->domain) return EINVAL;
    out->qp_handle = add_opened(qp, xrcd);
    out->qpn = qp->number;
    return 0;
}

int destroy_qp(struct command *command) {
    const struct ib_uverbs_destroy_qp *in = command->in;
    struct ib_uverbs_destroy_qp_resp *out = command->out;
    enum kind kind = object_get(command->context, in->qp_handle, KIND_QP) ? KIND_QP : KIND_OPENED_QP;
    return object_destroy(command->context, in->qp_handle, kind, &out->events_reported);
}

static struct attachment *find_attachment(const struct qp *qp, const uint8_t gid[16]) {
    FOR_EACH(struct attachment, attachment, &qp->device->attachments) {
        if (attachment->qp == qp && memcmp(attachment->gid, gid, sizeof attachment->gid) == 0) return attachment;
    }
    return NULL;
}

int attach_mcast(struct command *command) {
    const struct ib_uverbs_attach_mcast *in = command->in;
    struct qp *qp = qp_get(command->context, in->qp_handle);
    if (!qp || qp->type != IBV_QPT_UD || !is_multicast(in->gid)) return EINVAL;
    if (!qp->device->ethernet && qp->state >= IBV_QPS_INIT && (in->mlid < 0xc000 || in->mlid == 0xffff)) return EINVAL;
    if (find_attachment(qp, in->gid)) return 0;
    struct attachment *attachment = NEW(struct attachment, .qp = qp);
    memcpy(attachment->gid, in->gid, sizeof attachment->gid);
    attachment->number = table_add(&qp->device->attachments, attachment);
    qp->object.users++;
    return 0;
}

int detach_mcast(struct command *command) {
    const struct ib_uverbs_detach_mcast *in = command->in;
    struct qp *qp = qp_get(command->context, in->qp_handle);
    struct attachment *attachment = qp ? find_attachment(qp, in->gid) : NULL;
    if (!attachment) return EINVAL;
    detach(attachment);
    return 0;
}
