// What a connected queue pair does with the packets that reach it.
#include "card.h"

// A reliable responder fails, and says why in its answer and in an event. An unreliable one only drops the message.
static int refuse(struct qp *qp, int syndrome) {
    if (!is_reliable(qp->type)) return syndrome;
    qp->state = IBV_QPS_ERR;
    bool access = syndrome == MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR;
    object_raise(&qp->object, access ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR);
    return syndrome;
}

// An error that has a receive to complete raises no event.
static int fail_receive(struct qp *qp, int local_syndrome, int remote_syndrome) {
    receive_fail(qp, local_syndrome);
    return remote_syndrome;
}

static bool is_last(const struct packet *packet) { return packet->offset + packet->length == packet->total; }

static void complete(struct qp *qp, const struct packet *packet, int kind, const void *data) {
    struct mlx5_cqe64 entry = {
        .slid = htobe16(packet->from->lid),
        .flags_rqpn = htobe32(packet->path.sl << 24 | packet->source_qp),
        .imm_inval_pkey = kind == MLX5_CQE_RESP_SEND ? 0 : packet->immediate,
        .byte_cnt = htobe32(packet->total),
    };
    receive_complete(qp, (struct completion){entry, kind, .solicited = packet->solicited, .data = data});
}

static int take_send(struct qp *qp, struct srq *srq, struct packet *packet) {
    // The receive of an unreliable message that lost its end serves the next one.
    if (!qp->receive.claimed && (packet->offset > 0 || !receive_claim(qp, srq))) return NOT_READY;
    const struct segments *segments = &qp->receive.segments;
    struct accessor accessor = receive_accessor(qp, srq);
    bool scatters = qp->scatters_receives && packet->total > 0 && packet->total <= cq_scatter_limit(receive_cq(qp));
    if (!scatters || !qp->device->unchecked_scatter) {
        if (packet->offset + packet->length > segments->length) {
            return fail_receive(qp, MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR, MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR);
        }
        void *data = scatters ? NULL : packet->data;
        if (!segments_move(accessor, segments, packet->offset, data, packet->length, IBV_ACCESS_LOCAL_WRITE)) {
            return fail_receive(qp, MLX5_CQE_SYNDROME_LOCAL_PROT_ERR, MLX5_CQE_SYNDROME_REMOTE_OP_ERR);
        }
    }
    if (!is_last(packet)) return 0;

    int kind = packet->opcode == MLX5_OPCODE_SEND_IMM ? MLX5_CQE_RESP_SEND_IMM : MLX5_CQE_RESP_SEND;
    if (packet->opcode == MLX5_OPCODE_SEND_INVAL) {
        kind = MLX5_CQE_RESP_SEND_INV;
        if (!window_invalidate_remotely(remote_accessor(qp, srq), be32toh(packet->immediate))) {
            return fail_receive(qp, MLX5_CQE_SYNDROME_LOCAL_ACCESS_ERR, MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR);
        }
    }
    complete(qp, packet, kind, scatters ? packet->data : NULL);
    return 0;
}

// The first packet names the whole range, so none of a WRITE lands if its end is out of bounds.
static int check_target(struct accessor accessor, const struct packet *packet, uint32_t right) {
    if (!(qp_rights(accessor.qp) & right)) return MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR;
    if (is_atomic(packet->opcode) && packet->address % 8) return MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR;
    bool allowed = packet->total == 0 || memory_allows(accessor, packet->rkey, packet->address, packet->total, right);
    return allowed ? 0 : MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR;
}

// It is atomic among the cards' operations, but not against a processor's: that is IBV_ATOMIC_HCA.
static bool apply_atomic(struct accessor accessor, struct packet *packet) {
    uint64_t old = 0, new;
    uint32_t key = packet->rkey;
    if (!memory_move(accessor, key, packet->address, &old, sizeof old, IBV_ACCESS_REMOTE_ATOMIC, false)) return false;
    memcpy(packet->data, &old, sizeof old);
    if (packet->opcode == MLX5_OPCODE_ATOMIC_CS && old != packet->compare) return true;
    new = packet->swap_or_add + (packet->opcode == MLX5_OPCODE_ATOMIC_FA ? old : 0);
    return memory_move(accessor, key, packet->address, &new, sizeof new, IBV_ACCESS_REMOTE_ATOMIC, true);
}

static int take_one_sided(struct qp *qp, struct srq *srq, struct packet *packet) {
    struct accessor accessor = remote_accessor(qp, srq);
    bool writes = is_write(packet->opcode), atomic = is_atomic(packet->opcode);
    bool notifies = packet->opcode == MLX5_OPCODE_RDMA_WRITE_IMM && is_last(packet);
    uint32_t right = writes ? IBV_ACCESS_REMOTE_WRITE : atomic ? IBV_ACCESS_REMOTE_ATOMIC : IBV_ACCESS_REMOTE_READ;
    int syndrome = check_target(accessor, packet, right);
    if (syndrome) return refuse(qp, syndrome);
    if (notifies && !qp->receive.claimed && !receive_claim(qp, srq)) return NOT_READY;

    uint64_t address = packet->address + packet->offset;
    bool moved = atomic ? apply_atomic(accessor, packet)
                        : !packet->length ||
                              memory_move(accessor, packet->rkey, address, packet->data, packet->length, right, writes);
    if (!moved) return refuse(qp, MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR);
    if (notifies) complete(qp, packet, MLX5_CQE_RESP_WR_IMM, NULL);
    return 0;
}

// Packets carry no number of the sender's queue pair. It is the sequence number that keeps a stranger's out, and an
// answer goes to the queue pair that the responder was connected to.
static bool is_expected(const struct qp *qp, const struct packet *packet) {
    const struct ib_uverbs_qp_dest *back = &qp->attr.dest;
    struct device *peer =
        qp->device->ethernet ? device_with_gid(qp->device, back->dgid) : device_with_lid(qp->device, back->dlid);
    if (peer != packet->from) return false;
    if (!is_reliable(qp->type)) return packet->offset == 0 || packet->psn == qp->attr.rq_psn;
    return packet->psn == qp->attr.rq_psn && packet->source_qp == qp->attr.dest_qp_num;
}

static int dispatch(struct qp *qp, struct srq *srq, struct packet *packet) {
    // Every packet but a message's last must be exactly as long as the responder's MTU.
    if (packet->mtu != qp->attr.path_mtu && packet->total > mtu_bytes(MIN(packet->mtu, qp->attr.path_mtu))) {
        return refuse(qp, MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR);
    }
    return is_send(packet->opcode) ? take_send(qp, srq, packet) : take_one_sided(qp, srq, packet);
}

int responder_take(struct qp *qp, struct packet *packet) {
    if (qp->state < IBV_QPS_RTR || qp->state == IBV_QPS_ERR || !is_expected(qp, packet)) return NO_ANSWER;
    if (qp->state == IBV_QPS_RTR && !qp->established) object_raise(&qp->object, IBV_EVENT_COMM_EST);
    qp->established = true;

    struct srq *srq = qp->domain ? table_get(&qp->device->srqs, packet->srq_number) : qp->srq;
    if (qp->domain && (!srq || !srq->xrcd || srq->xrcd->domain != qp->domain)) {
        return refuse(qp, MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR);
    }
    int outcome = dispatch(qp, srq, packet);
    // A process that is ending has lost its memory, and what was read from there must not count.
    if (receive_accessor(qp, srq).pd->context->process->ended) return NO_ANSWER;
    if (outcome == 0) qp->attr.rq_psn = psn_after(packet);
    packet->rnr_timer = qp->attr.min_rnr_timer;
    return outcome;
}
