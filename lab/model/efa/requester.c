// The send queue. All of its requests are under way at once, and each succeeds or fails by itself.
#include "efa.h"

// A READ or a WRITE moves this much at a time, from its end to its start.
enum { PART = 64 * 1024 };
#define RETRY_DELAY (200 * MICROSECOND)
#define TIMEOUT (2 * SECOND)

static struct accessor accessor_of(const struct efa_qp *qp) { return (struct accessor){qp->qp.pd, &qp->qp}; }

// The local buffers, or the inline data.
static const struct efa_buffer *local_part(const struct efa_send_entry *entry) {
    return &entry->buffers[entry->operation != EFA_SEND];
}

static struct segments segments_of(const struct efa_send_entry *entry) {
    struct segments segments = {.count = entry->length};
    for (uint32_t at = 0; at < segments.count; at++) {
        const struct efa_buffer *buffer = &local_part(entry)[at];
        segments.list[at] = (struct ibv_sge){buffer->address, buffer->length, buffer->key};
        segments.length += buffer->length;
    }
    return segments;
}

// What is wrong with an entry that no working provider writes, or null.
static const char *malformation(const struct efa_qp *qp, const struct efa_send_entry *entry) {
    if (entry->phase != !!(qp->fetched & qp->send_entries)) return "it has the wrong phase";
    if (!entry->is_meta || entry->extended || !entry->first || !entry->last) return "its control flags are wrong";
    if (entry->operation > EFA_WRITE) return "there is no such operation";
    if (entry->is_inline) return entry->length > EFA_MAX_INLINE ? "it has too much inline data" : NULL;
    if (entry->operation == EFA_SEND) return entry->length > EFA_MAX_SEND_SGE ? "it has too many buffers" : NULL;
    return entry->length != 1 ? "a READ or a WRITE has exactly one buffer" : NULL;
}

// Keys are checked even for an empty buffer.
static enum efa_status check(struct efa_request *request) {
    const struct efa_send_entry *entry = &request->entry;
    const struct qp *qp = &request->qp->qp;
    const struct efa_address *address = table_get(&qp->device->efa.addresses, entry->ah);
    uint32_t needs[] = {[EFA_READ] = EFA_HAS_READ, [EFA_WRITE] = EFA_HAS_WRITE};
    if (needs[entry->operation] & ~(qp->type == IBV_QPT_UD ? 0 : efa_capabilities(qp->device))) return EFA_UNSUPPORTED;
    if (!address || address->pd != qp->pd) return EFA_BAD_AH;
    request->length = entry->is_inline ? entry->length : 0;
    for (uint32_t at = 0; !entry->is_inline && at < entry->length; at++) {
        const struct efa_buffer *buffer = &local_part(entry)[at];
        uint32_t rights = entry->operation == EFA_READ ? IBV_ACCESS_LOCAL_WRITE : 0;
        if (!memory_allows(accessor_of(request->qp), buffer->key, buffer->address, buffer->length, rights))
            return EFA_BAD_LKEY;
        request->length += buffer->length;
    }
    request->left = request->length;
    return request->length > (entry->operation == EFA_SEND ? EFA_MAX_SEND : EFA_MAX_RDMA) ? EFA_BAD_LENGTH : EFA_OK;
}

// The provider reuses an entry once any request has completed, so the card copies each before it starts on one.
static bool fetch(struct efa_qp *qp) {
    struct process *process = qp->qp.object.context->process;
    uint16_t count = efa_doorbell(&qp->memory, EFA_SEND_DOORBELL) - qp->fetched;
    for (uint16_t at = 0; at < count && !process->ended; at++, qp->fetched++) {
        struct efa_send_entry entry = {0};
        memcpy(&entry, qp->send_ring + qp->fetched % qp->send_entries * qp->send_entry_size, qp->send_entry_size);
        const char *fault = malformation(qp, &entry);
        if (fault) {
            violation(process, "%s rejects entry %u of queue pair %u: %s", qp->qp.device->name, qp->fetched,
                      qp->qp.number, fault);
            break;
        }
        struct efa_request *request = qp->requests =
            NEW(struct efa_request, .next = qp->requests, .qp = qp, .entry = entry, .resume_at = efa_soon());
        enum efa_status status = check(request);
        if (status == EFA_OK && qp->qp.type != IBV_QPT_UD && qp->qp.device->efa.timeouts) {
            qp->qp.device->efa.timeouts--;
            status = qp->qp.device->efa.status ?: EFA_UNRESPONSIVE;
        }
        if (status != EFA_OK) efa_request_end(request, status);
    }
    return count > 0 && !process->ended;
}

// A packet that is on the wire stays there.
void efa_request_end(struct efa_request *request, enum efa_status status) {
    if (request->ended) return;
    if (request->held) request->held->request = NULL;
    request->held = NULL;
    request->ended = true;
    efa_report(request->qp, (struct efa_completion){.id = request->entry.id,
                                                    .status = status,
                                                    .queue = EFA_SEND_QUEUE,
                                                    .operation = request->entry.operation});
}

static bool move_local(const struct efa_request *request, const struct efa_packet *packet, uint32_t rights) {
    if (request->entry.is_inline) return memcpy((void *)packet->data, local_part(&request->entry), packet->length);
    struct segments segments = segments_of(&request->entry);
    return segments_move(accessor_of(request->qp), &segments, packet->offset, (void *)packet->data, packet->length,
                         rights);
}

void efa_requester_hear(struct efa_request *request, const struct efa_packet *packet, enum efa_status answer) {
    uint32_t rnr_limit = request->qp->qp.attr.rnr_retry;
    request->deadline = answer == EFA_NO_ANSWER ? request->deadline ?: now() + TIMEOUT : 0;
    if (answer == EFA_OK && request->entry.operation == EFA_READ && !move_local(request, packet, IBV_ACCESS_LOCAL_WRITE))
        answer = EFA_BAD_LKEY;
    if (answer == EFA_NO_ANSWER && now() > request->deadline) {
        efa_request_end(request, EFA_UNRESPONSIVE);
    } else if (answer == EFA_NO_ANSWER) {
        request->resume_at = now() + 10 * RETRY_DELAY;
    } else if (answer == EFA_REMOTE_NOT_READY && (rnr_limit == EFA_RETRY_FOR_EVER || request->rnr_retries++ < rnr_limit)) {
        request->resume_at = now() + RETRY_DELAY;
    } else if (answer != EFA_OK || (request->left = packet->offset) == 0) {
        efa_request_end(request, answer);
    }
}

// Sends the request's next packet. Returns whether that got it further.
static bool transmit(struct efa_request *request) {
    static union {
        struct efa_packet packet;
        char room[sizeof(struct efa_packet) + PART];
    } outgoing;
    struct efa_packet *packet = &outgoing.packet;
    const struct qp *qp = &request->qp->qp;
    const struct efa_address *address = table_get(&qp->device->efa.addresses, request->entry.ah);
    uint64_t length = MIN(request->left, PART);
    bool reliable = qp->type != IBV_QPT_UD;
    *packet = (struct efa_packet){.request = reliable ? request : NULL,
                                  .from = qp->device,
                                  .to = address->peer,
                                  .type = qp->type,
                                  .source_qp = qp->number,
                                  .entry = request->entry,
                                  .offset = request->left - length,
                                  .length = length,
                                  .total = request->length};
    if (request->entry.operation != EFA_READ && !move_local(request, packet, 0)) {
        efa_request_end(request, EFA_BAD_LKEY);
        return true;
    }
    enum efa_status answer = EFA_NO_ANSWER;
    if (qp->held || qp->device->all_held) request->held = efa_hold(packet);
    else if (!qp->cut) answer = efa_deliver(packet);
    if (!reliable) efa_request_end(request, EFA_OK);
    else if (!request->held) efa_requester_hear(request, packet, answer);
    return request->ended || answer == EFA_OK;
}

static void remove_ended(struct efa_qp *qp) {
    for (struct efa_request **link = &qp->requests, *request; (request = *link);) {
        if (request->ended) *link = request->next, free(request);
        else link = &request->next;
    }
}

// The newest request goes first.
bool efa_requester_run(struct efa_qp *qp) {
    bool worked = fetch(qp);
    uint64_t time = qp->requests ? now() : 0;
    for (struct efa_request *request = qp->requests; request; request = request->next) {
        if (qp->qp.object.context->process->ended) break;
        if (!request->ended && !request->held && request->resume_at <= time) worked |= transmit(request);
    }
    remove_ended(qp);
    return worked;
}

bool efa_requests_end(struct efa_qp *qp, enum efa_status status) {
    bool any = fetch(qp) || qp->requests;
    for (struct efa_request *request = qp->requests; request; request = request->next) efa_request_end(request, status);
    remove_ended(qp);
    return any;
}

void efa_requests_forget(struct efa_qp *qp) {
    efa_requests_end(qp, EFA_FLUSHED);
    for (struct efa_report *report; (report = qp->reports); free(report)) qp->reports = report->next;
}

void efa_give_up(struct qp *qp) {
    if (qp->type != IBV_QPT_UD && qp->state == IBV_QPS_RTS) efa_requests_end((struct efa_qp *)qp, EFA_UNRESPONSIVE);
}
