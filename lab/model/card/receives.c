// Taking receives from a queue pair's ring or from a shared queue, and completing them.
#include "card.h"

static bool refresh(struct receives *ring, const struct doorbell *doorbell) {
    uint32_t record;
    if (!doorbell_read(doorbell, MLX5_RCV_DBR, &record)) return false;
    ring->posted = record;
    if ((uint16_t)(ring->posted - ring->taken) <= ring->entries) return true;
    violation(doorbell->process, "a doorbell record overruns its ring of %u receives", ring->entries);
    return false;
}

static void check_limit(struct srq *srq) {
    struct receives *ring = &srq->receives;
    if (!srq->limit || !refresh(ring, &srq->doorbell) || (uint16_t)(ring->posted - ring->taken) >= srq->limit) return;
    srq->limit = 0;
    object_raise(&srq->object, IBV_EVENT_SRQ_LIMIT_REACHED);
}

bool receive_claim(struct qp *qp, struct srq *srq) {
    struct receives *ring = srq ? &srq->receives : &qp->receives;
    const struct doorbell *doorbell = srq ? &srq->doorbell : &qp->doorbell;
    if (!ring->entries) return false;
    if (ring->posted == ring->taken && (!refresh(ring, doorbell) || ring->posted == ring->taken)) return false;

    struct mlx5_wqe_data_seg entry[MAX_RECV_ENTRY / 16];
    uint16_t index = srq ? srq->head : ring->taken;
    uint64_t slot = ring->ring + ((uint64_t)(index & (ring->entries - 1)) << ring->shift);
    dma_read(doorbell->process, entry, slot, 1 << ring->shift);
    if (doorbell->process->ended) return false;
    ring->taken++;
    // A shared queue's entry starts with the link to the next one, and a signed one with its signature.
    size_t first = srq || qp->has_signatures;
    segments_parse(&qp->receive.segments, entry + first, (1 << ring->shift) / sizeof *entry - first);
    qp->receive.claimed = true;
    qp->receive.srq = srq;
    qp->receive.index = index;
    if (srq) {
        struct mlx5_wqe_srq_next_seg link;
        memcpy(&link, entry, sizeof link);
        srq->head = be16toh(link.next_wqe_index);
        check_limit(srq);
    }
    return true;
}

struct accessor receive_accessor(const struct qp *qp, const struct srq *srq) {
    return (struct accessor){srq ? srq->pd : qp->pd, qp};
}

struct accessor remote_accessor(const struct qp *qp, const struct srq *srq) {
    return (struct accessor){qp->domain ? srq->pd : qp->pd, qp};
}

struct cq *receive_cq(const struct qp *qp) {
    return qp->domain ? qp->receive.srq->cq : qp->recv_cq;
}

void receive_complete(struct qp *qp, struct completion completion) {
    completion.entry.srqn_uidx = htobe32(qp->domain ? qp->receive.srq->user_index : qp->user_index);
    completion.entry.sop_drop_qpn = htobe32(qp->number);
    completion.entry.wqe_counter = htobe16(qp->receive.index);
    cq_push(receive_cq(qp), completion);
    qp->receive.claimed = false;
}

void receive_fail(struct qp *qp, int syndrome) {
    qp->state = IBV_QPS_ERR;
    receive_complete(qp, (struct completion){.kind = MLX5_CQE_RESP_ERR, .syndrome = syndrome});
}

// Of a shared queue, only the receive that a message has begun to fill is flushed.
bool receives_flush(struct qp *qp) {
    const struct receives *own = &qp->receives;
    bool any =
        qp->receive.claimed || (own->entries && (uint16_t)doorbell_hint(&qp->doorbell, MLX5_RCV_DBR) != own->taken);
    while (any && (qp->receive.claimed || receive_claim(qp, NULL))) receive_fail(qp, MLX5_CQE_SYNDROME_WR_FLUSH_ERR);
    if (qp->srq && !qp->last_wqe_reached) object_raise(&qp->object, IBV_EVENT_QP_LAST_WQE_REACHED);
    qp->last_wqe_reached = true;
    return any;
}
