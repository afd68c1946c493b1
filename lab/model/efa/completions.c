// Writing completion entries, in no particular order, and raising completion events.
#include "efa.h"

uint64_t efa_soon(void) {
    long chance = random();
    return chance % 4 ? 0 : now() + chance / 4 % (100 * MICROSECOND);
}

void efa_report(struct efa_qp *qp, struct efa_completion entry) {
    entry.qp_number = qp->qp.number;
    qp->reports = NEW(struct efa_report, .next = qp->reports, .entry = entry, .due = efa_soon());
}

// The card does not look for room: in a full ring it overwrites the oldest entry.
static void write_entry(struct efa_cq *cq, struct efa_completion entry) {
    enum { PHASE_BYTE = 3 };
    int ring = entry.queue == EFA_RECV_QUEUE ? cq->rings - 1 : 0;
    uint32_t index = cq->produced[ring]++, entries = cq->cq.entries, size = cq->cq.entry_size;
    char *slot = cq->memory.bytes + LARGEST_PAGE + (ring * entries + index % entries) * size, *bytes = (char *)&entry;
    entry.phase = !(index & entries);
    memcpy(slot, bytes, PHASE_BYTE);
    memcpy(slot + PHASE_BYTE + 1, bytes + PHASE_BYTE + 1, size - PHASE_BYTE - 1);
    __atomic_store_n(slot + PHASE_BYTE, bytes[PHASE_BYTE], __ATOMIC_RELEASE);
    cq->cq.produced++;
}

// The newest comes first.
bool efa_reports_write(struct efa_qp *qp, bool all) {
    bool wrote = false;
    uint64_t time = qp->reports ? now() : 0;
    for (struct efa_report **link = &qp->reports, *report; (report = *link);) {
        if (!all && report->due > time) {
            link = &report->next;
            continue;
        }
        struct cq *cq = report->entry.queue == EFA_RECV_QUEUE ? qp->qp.recv_cq : qp->qp.send_cq;
        write_entry((struct efa_cq *)cq, report->entry);
        *link = report->next;
        free(report);
        wrote = true;
    }
    return wrote;
}

// A card sees every write to the doorbell, but the model sees only the last. A poll that has found entries may have
// overwritten an arming, which those entries would have answered, so it counts as one.
bool efa_cq_notify(struct efa_cq *efa_cq) {
    struct cq *cq = &efa_cq->cq;
    if (!cq->channel) return false;
    uint32_t doorbell = efa_doorbell(&efa_cq->memory, 0);
    uint16_t consumed = doorbell;
    bool due = consumed != (doorbell >> EFA_ARM_SHIFT ? (uint16_t)cq->produced : efa_cq->consumed);
    efa_cq->consumed = consumed;
    if (!due || (doorbell >> EFA_SEQUENCE_SHIFT & 3) != cq->events % 4) return false;
    cq->events++;
    file_push(cq->channel, cq, &cq->events_reported, &cq->object.user_handle, sizeof cq->object.user_handle);
    return true;
}
