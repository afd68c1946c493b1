// The network: finding a packet's responder, and keeping packets back when a test says so.
#include "efa.h"

// The newest comes first.
static struct efa_packet *held;

// It is the card that answers for a queue pair that does not exist.
enum efa_status efa_deliver(struct efa_packet *packet) {
    if (!link_is_up(packet->from, packet->to)) return EFA_NO_ANSWER;
    struct efa_qp *qp = table_get(&packet->to->qps, packet->entry.destination_qp);
    if (!qp || qp->qp.object.context->process->ended) return EFA_REMOTE_BAD_QP;
    return qp->qp.cut ? EFA_NO_ANSWER : efa_responder_take(qp, packet);
}

struct efa_packet *efa_hold(const struct efa_packet *packet) {
    size_t size = sizeof *packet + packet->length;
    struct efa_packet *copy = memcpy(reallocate(NULL, size), packet, size);
    copy->next = held;
    return held = copy;
}

// A packet arrives whatever has become of its sender, who hears the answer only if it still waits for that.
void efa_release(const struct device *from, uint32_t qp_number) {
    for (struct efa_packet **link = &held, *packet; (packet = *link);) {
        if (packet->from != from || (qp_number != NO_QP && packet->source_qp != qp_number)) {
            link = &packet->next;
            continue;
        }
        *link = packet->next;
        enum efa_status answer = efa_deliver(packet);
        struct efa_request *request = packet->request;
        if (request) request->held = NULL;
        if (request && request->qp->qp.state == IBV_QPS_RTS) efa_requester_hear(request, packet, answer);
        free(packet);
    }
}

uint32_t efa_held(const struct device *from) {
    uint32_t count = 0;
    for (const struct efa_packet *packet = held; packet; packet = packet->next) count += packet->from == from;
    return count;
}
