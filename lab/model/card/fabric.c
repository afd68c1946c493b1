// The wire: finding a packet's responders, and keeping packets back when a test says so.
#include "card.h"

// In the order in which they were sent.
static struct packet **held;
static size_t held_count;

// A port drops a packet that is longer than its MTU.
static bool passes(const struct packet *packet, const struct device *to) {
    return link_is_up(packet->from, to) &&
           MIN(packet->length, mtu_bytes(packet->mtu)) <= mtu_bytes(MIN(packet->from->mtu, to->mtu));
}

static struct device *destination(const struct packet *packet) {
    struct device *by_gid = device_with_gid(packet->from, packet->path.dgid);
    if (packet->from->ethernet) return by_gid;
    struct device *by_lid = device_with_lid(packet->from, packet->path.dlid);
    return !packet->path.is_global || by_gid == by_lid ? by_lid : NULL;
}

static void multicast(struct packet *packet) {
    for (struct device *to = devices; to < devices + DEVICES; to++) {
        if (!passes(packet, to)) continue;
        FOR_EACH(struct attachment, attachment, &to->attachments) {
            struct qp *qp = attachment->qp;
            bool blocked = qp->blocks_own_multicast && to == packet->from && qp->number == packet->source_qp;
            if (!blocked && !qp->cut && memcmp(attachment->gid, packet->path.dgid, sizeof attachment->gid) == 0) {
                datagram_take(qp, packet);
            }
        }
    }
}

int fabric_deliver(struct packet *packet) {
    if (packet->path.is_global && packet->path.sgid_index >= packet->from->gid_count) return NO_ANSWER;
    if (packet->type == IBV_QPT_UD && packet->path.is_global && is_multicast(packet->path.dgid)) {
        if (packet->destination_qp == NO_QP) multicast(packet);
        return 0;
    }
    struct device *to = destination(packet);
    struct qp *qp = passes(packet, to) ? table_get(&to->qps, packet->destination_qp) : NULL;
    if (!qp || qp->cut || qp->type != (packet->type == IBV_QPT_XRC_SEND ? IBV_QPT_XRC_RECV : packet->type))
        return NO_ANSWER;
    if (qp->type != IBV_QPT_UD) return responder_take(qp, packet);
    datagram_take(qp, packet);
    return 0;
}

struct packet *fabric_hold(const struct packet *packet) {
    size_t size = sizeof *packet + packet->length;
    held = reallocate(held, (held_count + 1) * sizeof *held);
    return held[held_count++] = memcpy(reallocate(NULL, size), packet, size);
}

// A packet arrives whatever has become of its sender, who hears the answer only if it still waits for that.
void fabric_release(const struct device *from, uint32_t qp_number) {
    size_t kept = 0;
    for (size_t at = 0; at < held_count; at++) {
        struct packet *packet = held[at];
        if (packet->from != from || (qp_number != NO_QP && packet->source_qp != qp_number)) {
            held[kept++] = packet;
            continue;
        }
        int outcome = fabric_deliver(packet);
        struct qp *sender = table_get(&from->qps, packet->source_qp);
        if (sender && sender->request.held == packet) {
            sender->request.held = NULL;
            if (sender->state == IBV_QPS_RTS) requester_hear(sender, packet, outcome);
        }
        free(packet);
    }
    held_count = kept;
}

uint32_t fabric_held(const struct device *from) {
    uint32_t count = 0;
    for (size_t at = 0; at < held_count; at++) count += held[at]->from == from;
    return count;
}
