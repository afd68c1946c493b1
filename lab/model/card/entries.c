// Reading the entries of a send queue. One that no provider should have written is a violation.
#include "card.h"

enum { BLOCK = MLX5_SEND_WQE_BB, SEGMENT = 16 };

static bool transport_has(enum ibv_qp_type type, uint32_t opcode) {
    if (opcode == MLX5_OPCODE_NOP || opcode == MLX5_OPCODE_SEND || opcode == MLX5_OPCODE_SEND_IMM) return true;
    if (type == IBV_QPT_UD) return false;
    return is_send(opcode) || is_write(opcode) || opcode == MLX5_OPCODE_UMR || (is_fetch(opcode) && is_reliable(type));
}

// Finds the segments that follow the control segment. Returns what is wrong with them, or null.
static const char *parse(const struct qp *qp, struct request *request) {
    const char *at = request->bytes + sizeof(struct mlx5_wqe_ctrl_seg), *end = request->bytes + request->size;
    if (!transport_has(qp->type, request->opcode)) return "its transport has no such opcode";
    if (request->opcode == MLX5_OPCODE_UMR || request->opcode == MLX5_OPCODE_NOP) return NULL;
    if (qp->type == IBV_QPT_XRC_SEND) {
        request->srq_number = be32toh(*(const __be32 *)at);
        at += SEGMENT;
    }
    if (qp->type == IBV_QPT_UD) {
        request->address = (const void *)at;
        at += sizeof *request->address;
    }
    if (!is_send(request->opcode)) {
        request->remote = (const void *)at;
        at += sizeof *request->remote;
    }
    if (is_atomic(request->opcode)) {
        request->operands = (const void *)at;
        at += sizeof *request->operands;
    }
    if (at > end) return "it is too short for its opcode";

    uint32_t first_count = at < end ? be32toh(*(const __be32 *)at) : 0;
    if (first_count & MLX5_INLINE_SEG) {
        request->inline_data = at + sizeof first_count;
        request->segments.length = first_count & ~MLX5_INLINE_SEG;
        if (is_fetch(request->opcode)) return "a READ or an atomic cannot be inline";
        if (roundup(sizeof first_count + request->segments.length, SEGMENT) == (size_t)(end - at)) return NULL;
        return "its size does not match that of its inline data";
    }
    segments_parse(&request->segments, at, (end - at) / SEGMENT);
    return NULL;
}

static void read_blocks(struct qp *qp, uint32_t first, uint32_t end) {
    for (uint32_t block = first, run; block < end; block += run) {
        uint32_t slot = (qp->fetched + block) & (qp->send_blocks - 1);
        run = MIN(end - block, qp->send_blocks - slot);
        dma_read(qp->doorbell.process, qp->request.bytes + block * BLOCK, qp->send_ring + slot * BLOCK, run * BLOCK);
    }
}

static const char *read_entry(struct qp *qp) {
    struct request *request = &qp->request;
    const struct mlx5_wqe_ctrl_seg *control = (void *)request->bytes;
    // A slot is free only once a completion has been written for its entry or a later one.
    if ((uint16_t)(qp->posted - qp->reported) > qp->send_blocks) return "the doorbell record overruns the ring";
    read_blocks(qp, 0, 1);
    request->opcode = be32toh(control->opmod_idx_opcode) & 0xff;
    request->size = (be32toh(control->qpn_ds) & 0x3f) * SEGMENT;
    uint32_t blocks = howmany(request->size, BLOCK);
    if ((be32toh(control->opmod_idx_opcode) >> 8 & 0xffff) != qp->fetched) return "it carries another index";
    if (be32toh(control->qpn_ds) >> 8 != qp->number) return "it carries another queue pair's number";
    if (blocks == 0) return "its size is 0";
    if (blocks > (uint16_t)(qp->posted - qp->fetched)) return "it reaches past the doorbell record";
    read_blocks(qp, 1, blocks);
    return parse(qp, request);
}

bool request_fetch(struct qp *qp) {
    uint32_t record;
    if (qp->posted == qp->fetched) {
        if ((uint16_t)doorbell_hint(&qp->doorbell, MLX5_SND_DBR) == qp->fetched) return false;
        if (!doorbell_read(&qp->doorbell, MLX5_SND_DBR, &record) || (qp->posted = record) == qp->fetched) return false;
    }
    qp->request = (struct request){0};
    const char *fault = read_entry(qp);
    if (fault) {
        violation(qp->doorbell.process, "%s rejects entry %u of queue pair %u (opcode %#x): %s", qp->device->name,
                  qp->fetched, qp->number, qp->request.opcode, fault);
    }
    return qp->request.fetched = !qp->doorbell.process->ended;
}
