// Carrying out the requests of a send queue, one at a time and in order.
#include "card.h"

static const struct mlx5_wqe_ctrl_seg *control_of(const struct qp *qp) { return (const void *)qp->request.bytes; }

static struct accessor accessor_of(const struct qp *qp) { return (struct accessor){qp->pd, qp}; }

// A request that fails has a completion, signalled or not.
static void finish(struct qp *qp, int syndrome, const void *data) {
    struct request *request = &qp->request;
    uint16_t index = qp->fetched;
    qp->fetched += howmany(request->size, MLX5_SEND_WQE_BB);
    request->fetched = false;
    request->held = NULL;
    if (syndrome && qp->state == IBV_QPS_RTS) qp->state = is_reliable(qp->type) ? IBV_QPS_ERR : IBV_QPS_SQE;
    if (!syndrome && !(control_of(qp)->fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE)) return;
    qp->reported = qp->fetched;
    struct mlx5_cqe64 entry = {
        .srqn_uidx = htobe32(qp->user_index),
        .byte_cnt = htobe32(syndrome ? 0 : request->segments.length),
        .sop_drop_qpn = htobe32(request->opcode << 24 | qp->number),
        .wqe_counter = htobe16(index),
    };
    cq_push(qp->send_cq,
            (struct completion){entry, syndrome ? MLX5_CQE_REQ_ERR : MLX5_CQE_REQ, syndrome, .data = data});
}

static void address_datagram(const struct qp *qp, struct packet *packet) {
    const struct mlx5_wqe_av *address = qp->request.address;
    uint32_t header = be32toh(address->grh_gid_fl), qkey = be32toh(address->key.qkey.qkey);
    packet->mtu = qp->device->mtu;
    packet->destination_qp = be32toh(address->dqp_dct) & 0xffffff;
    // A key with its top bit set stands for the queue pair's own.
    packet->qkey = qkey >> 31 ? qp->attr.qkey : qkey;
    packet->path = (struct ib_uverbs_qp_dest){
        .flow_label = header & 0xfffff,
        .dlid = be16toh(address->rlid),
        .sgid_index = header >> 20,
        .hop_limit = address->hop_limit,
        .traffic_class = address->tclass,
        .sl = qp->device->ethernet ? address->stat_rate_sl >> 1 & 7 : address->stat_rate_sl & 15,
        .is_global = qp->device->ethernet || header >> 30 & 1,
    };
    memcpy(packet->path.dgid, address->rgid, sizeof packet->path.dgid);
}

static struct packet *next_packet(const struct qp *qp) {
    static struct packet *packet;
    const struct request *request = &qp->request;
    if (!packet) packet = reallocate(NULL, sizeof *packet + BURST);
    *packet = (struct packet){
        .from = qp->device,
        .source_qp = qp->number,
        .path = qp->attr.dest,
        .type = qp->type,
        .mtu = qp->attr.path_mtu,
        .destination_qp = qp->attr.dest_qp_num,
        .psn = qp->attr.sq_psn,
        .opcode = request->opcode,
        .srq_number = request->srq_number,
        .rkey = request->remote ? be32toh(request->remote->rkey) : 0,
        .immediate = control_of(qp)->imm,
        .solicited = control_of(qp)->fm_ce_se & MLX5_WQE_CTRL_SOLICITED,
        .address = request->remote ? be64toh(request->remote->raddr) : 0,
        .compare = request->operands ? be64toh(request->operands->compare) : 0,
        .swap_or_add = request->operands ? be64toh(request->operands->swap_add) : 0,
        .offset = request->done,
        .length = MIN(request->segments.length - request->done, BURST),
        .total = request->segments.length,
    };
    if (request->address) address_datagram(qp, packet);
    return packet;
}

// Checks the request's lengths, and puts its next bytes into the packet.
static int load(const struct qp *qp, struct packet *packet) {
    const struct request *request = &qp->request;
    if (packet->total > (request->address ? mtu_bytes(packet->mtu) : MAX_MESSAGE))
        return MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR;
    if (is_atomic(request->opcode) && packet->total != sizeof(uint64_t)) return MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR;
    if (request->inline_data) memcpy(packet->data, request->inline_data, packet->length);
    if (request->inline_data || is_fetch(request->opcode)) return 0;
    bool allowed = segments_move(accessor_of(qp), &request->segments, packet->offset, packet->data, packet->length, 0);
    return allowed ? 0 : MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
}

static void await_timeout(struct qp *qp) {
    // A timeout of 0 is none.
    qp->request.resume_at = qp->attr.timeout ? now() + (UINT64_C(4096) << qp->attr.timeout) : UINT64_MAX;
    qp->request.timed_out = qp->request.retries++ == qp->attr.retry_cnt;
}

// The codes 1, 2, 3, 4, 5, ... stand for 10, 20, 30, 40, 60, 80, 120, ... microseconds, and 0 follows 31.
static uint64_t rnr_delay(uint32_t code) {
    if (code == 0) code = 32;
    return code == 1 ? 10 * MICROSECOND : (code % 2 ? 15 : 10) * MICROSECOND << code / 2;
}

static void await_receive(struct qp *qp, const struct packet *packet) {
    enum { FOR_EVER = 7 };
    qp->request.retries = 0;
    if (qp->attr.rnr_retry != FOR_EVER && qp->request.rnr_retries++ == qp->attr.rnr_retry) {
        finish(qp, MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR, NULL);
    } else {
        qp->request.resume_at = now() + rnr_delay(packet->rnr_timer);
    }
}

static void advance(struct qp *qp, const struct packet *packet) {
    struct request *request = &qp->request;
    // With sq_sig_all, a short answer travels in the completion, and the provider copies it out.
    bool fetched = is_fetch(request->opcode);
    bool scatters = fetched && qp->scatters_reads && packet->total > 0 && packet->total <= 32 &&
                    qp->send_cq->entry_size == 64 && control_of(qp)->fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE;
    void *data = scatters ? NULL : (void *)packet->data;
    if (fetched && !segments_move(accessor_of(qp), &request->segments, packet->offset, data, packet->length,
                                  IBV_ACCESS_LOCAL_WRITE)) {
        return finish(qp, MLX5_CQE_SYNDROME_LOCAL_PROT_ERR, NULL);
    }
    qp->attr.sq_psn = psn_after(packet);
    request->retries = request->rnr_retries = 0;
    request->done += packet->length;
    if (request->done == packet->total) finish(qp, 0, scatters ? packet->data : NULL);
}

void requester_hear(struct qp *qp, const struct packet *packet, int outcome) {
    if (outcome == 0 || !is_reliable(qp->type)) advance(qp, packet);
    else if (outcome == NO_ANSWER) await_timeout(qp);
    else if (outcome == NOT_READY) await_receive(qp, packet);
    else finish(qp, outcome, NULL);
}

void requester_give_up(struct qp *qp) {
    if (qp->state != IBV_QPS_RTS || !is_reliable(qp->type) || !qp->request.fetched) return;
    finish(qp, MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR, NULL);
}

// Returns the bytes that it moved.
static uint64_t transmit(struct qp *qp) {
    struct packet *packet = next_packet(qp);
    int syndrome = load(qp, packet);
    if (qp->doorbell.process->ended) return BURST;
    if (syndrome) finish(qp, syndrome, NULL);
    else if (qp->cut) requester_hear(qp, packet, NO_ANSWER);
    else if (!qp->held && !qp->device->all_held) requester_hear(qp, packet, fabric_deliver(packet));
    else if (is_reliable(qp->type)) qp->request.held = fabric_hold(packet);
    else requester_hear(qp, fabric_hold(packet), 0);
    return packet->length;
}

// Each queue pair gets a short turn, so that none holds up the others or the kernel's calls.
bool requester_run(struct qp *qp) {
    enum { TURN = 64 };
    struct request *request = &qp->request;
    uint64_t steps = 0, bytes = 0;
    if (!qp->send_blocks || qp->state < IBV_QPS_RTS) return false;
    for (; steps < TURN && bytes < BURST && !qp->doorbell.process->ended; steps++) {
        if (!request->fetched && !request_fetch(qp)) break;
        if (qp->state != IBV_QPS_RTS) finish(qp, MLX5_CQE_SYNDROME_WR_FLUSH_ERR, NULL);
        else if (request->held || (request->resume_at && now() < request->resume_at)) break;
        else if (request->timed_out) requester_give_up(qp);
        else if (request->opcode == MLX5_OPCODE_UMR) finish(qp, window_change(qp), NULL);
        else if (request->opcode == MLX5_OPCODE_NOP) finish(qp, 0, NULL);
        else bytes += transmit(qp);
    }
    return steps > 0;
}
