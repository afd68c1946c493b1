// What a queue pair does with a packet. An error concerns that packet alone, and never changes the queue pair's state.
#include "efa.h"

// A UD receive starts with room for a routing header, which the card leaves as it is.
enum { HEADER_ROOM = 40 };

struct efa_receive {
    uint16_t id;
    struct segments segments;
};

// Takes the next receive from the ring. False if none is posted.
static bool claim(struct efa_qp *qp, struct efa_receive *receive) {
    uint16_t posted = efa_doorbell(&qp->memory, EFA_RECV_DOORBELL) - qp->taken;
    struct segments *segments = &receive->segments;
    segments->count = segments->length = 0;
    while (segments->count < MIN(posted, EFA_MAX_RECV_SGE)) {
        struct efa_recv_entry entry = qp->recv_ring[qp->taken++ % qp->recv_entries];
        if (entry.first != (segments->count == 0)) break;
        if (entry.first) receive->id = entry.id;
        segments->list[segments->count++] = (struct ibv_sge){entry.address, entry.length, entry.key};
        segments->length += entry.length;
        if (entry.last) return true;
    }
    if (posted) {
        violation(qp->qp.object.context->process, "%s rejects a receive of queue pair %u: its segments are not marked",
                  qp->qp.device->name, qp->qp.number);
    }
    return false;
}

bool efa_receives_flush(struct efa_qp *qp) {
    bool any = false;
    for (struct efa_receive receive; claim(qp, &receive); any = true) {
        efa_report(qp, (struct efa_completion){.id = receive.id, .status = EFA_FLUSHED, .queue = EFA_RECV_QUEUE});
    }
    return any;
}

static void complete(struct efa_qp *qp, uint16_t id, const struct efa_packet *packet, uint32_t length,
                     enum efa_status status) {
    const struct efa_address *address = efa_address_of(qp->qp.pd, packet->from);
    struct efa_completion entry = {
        .id = id,
        .status = status,
        .queue = EFA_RECV_QUEUE,
        .has_immediate = packet->entry.has_immediate,
        .operation = packet->entry.operation,
        .length = length,
        .ah = address ? address->number : EFA_UNKNOWN_AH,
        .source_qp = packet->source_qp,
        .immediate = packet->entry.immediate,
    };
    if (packet->entry.operation == EFA_WRITE) entry.length_high = length >> 16;
    else if (!address && ((struct efa_cq *)qp->qp.recv_cq)->with_source_gid)
        memcpy(entry.source_gid, &packet->from->gids[0].gid, sizeof entry.source_gid);
    efa_report(qp, entry);
}

static enum efa_status take_send(struct efa_qp *qp, struct efa_packet *packet) {
    struct accessor accessor = {qp->qp.pd, &qp->qp};
    struct efa_receive receive;
    uint32_t offset = qp->qp.type == IBV_QPT_UD ? HEADER_ROOM : 0, length = offset + packet->length;
    if (!claim(qp, &receive)) return EFA_REMOTE_NOT_READY;
    enum efa_status status = length > receive.segments.length ? EFA_BAD_LENGTH : EFA_OK;
    if (!status &&
        !segments_move(accessor, &receive.segments, offset, packet->data, packet->length, IBV_ACCESS_LOCAL_WRITE)) {
        status = EFA_BAD_LKEY;
    }
    complete(qp, receive.id, packet, length, status);
    return status == EFA_OK ? EFA_OK : status == EFA_BAD_LENGTH ? EFA_REMOTE_BAD_LENGTH : EFA_REMOTE_BAD_STATUS;
}

// The bytes of a WRITE land even if its immediate then finds no receive.
static enum efa_status take_rdma(struct efa_qp *qp, struct efa_packet *packet) {
    struct accessor accessor = {qp->qp.pd, &qp->qp};
    const struct efa_buffer *remote = &packet->entry.buffers[0];
    bool writes = packet->entry.operation == EFA_WRITE;
    uint32_t rights = writes ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_REMOTE_READ;
    struct efa_receive receive;
    if (!efa_address_of(qp->qp.pd, packet->from)) return EFA_REMOTE_UNKNOWN_PEER;
    if (!memory_allows(accessor, remote->key, remote->address, packet->total, rights)) return EFA_REMOTE_BAD_ADDRESS;
    if (packet->length)
        memory_move(accessor, remote->key, remote->address + packet->offset, packet->data, packet->length, rights, writes);
    if (!writes || !packet->entry.has_immediate || packet->offset > 0) return EFA_OK;
    if (!claim(qp, &receive)) return EFA_REMOTE_NOT_READY;
    complete(qp, receive.id, packet, packet->total, EFA_OK);
    return EFA_OK;
}

enum efa_status efa_responder_take(struct efa_qp *qp, struct efa_packet *packet) {
    bool ready = qp->qp.state == IBV_QPS_RTR || qp->qp.state == IBV_QPS_RTS;
    if (!ready || qp->qp.type != packet->type || qp->qp.attr.qkey != packet->entry.qkey) return EFA_REMOTE_BAD_QP;
    return packet->entry.operation == EFA_SEND ? take_send(qp, packet) : take_rdma(qp, packet);
}
