// One round of all the cards' work.
#include "card.h"

#include "../efa/hooks.h"

void qp_reset(struct qp *qp) {
    qp->reported = qp->fetched = qp->posted = qp->receives.taken = qp->receives.posted = 0;
    qp->request = (struct request){0};
    qp->receive = (struct receive){0};
    qp->established = qp->last_wqe_reached = false;
}

uint32_t qp_rights(const struct qp *qp) {
    uint32_t fetches = qp->attr.max_dest_rd_atomic ? IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC : 0;
    return qp->attr.qp_access_flags & (IBV_ACCESS_REMOTE_WRITE | fetches);
}

static bool run_qp(struct qp *qp) {
    bool overrun = (qp->send_cq && qp->send_cq->overrun) || (qp->recv_cq && qp->recv_cq->overrun);
    if (overrun && qp->state != IBV_QPS_RESET && qp->state != IBV_QPS_ERR) {
        qp->state = IBV_QPS_ERR;
        object_raise(&qp->object, IBV_EVENT_QP_FATAL);
    }
    bool worked = requester_run(qp);
    return (qp->state == IBV_QPS_ERR && receives_flush(qp)) || worked;
}

bool card_run(void) {
    bool worked = false;
    clock_tick();
    FOR_EACH(struct process, process, &processes) doorbells_scan(process);
    for (struct device *device = devices; device < devices + DEVICES; device++) {
        if (device->failed) continue;
        if (device->is_efa) worked |= efa_run(device);
        else FOR_EACH(struct qp, qp, &device->qps) worked |= run_qp(qp);
    }
    for (struct device *device = devices; device < devices + DEVICES; device++) {
        if (device->failed || device->is_efa) continue;
        FOR_EACH(struct cq, cq, &device->cqs) worked |= cq_notify(cq);
    }
    return worked;
}
