// One round of a card's work, and the settings by which a test changes the card.
#include "efa.h"

bool efa_flush(struct efa_qp *qp) {
    bool any = efa_requests_end(qp, EFA_FLUSHED);
    any |= efa_receives_flush(qp);
    return efa_reports_write(qp, true) || any;
}

bool efa_run(struct device *device) {
    bool worked = false;
    FOR_EACH(struct efa_qp, qp, &device->qps) {
        if (qp->qp.state == IBV_QPS_RTS) worked |= efa_requester_run(qp);
        if (qp->qp.state == IBV_QPS_ERR && device->efa.flushes == FLUSH_ON_ERROR) worked |= efa_flush(qp);
    }
    FOR_EACH(struct efa_qp, qp, &device->qps) worked |= efa_reports_write(qp, false);
    FOR_EACH(struct efa_cq, cq, &device->cqs) worked |= efa_cq_notify(cq);
    return worked;
}

const char *efa_set(struct device *device, const char *name, const char *value) {
    static const char *const flushes[] = {
        [FLUSH_ON_DESTROY] = "destroy", [FLUSH_ON_ERROR] = "error", [FLUSH_NEVER] = "never"};
    static const struct {
        const char *name;
        uint32_t bit;
    } capabilities[] = {
        {"read", EFA_HAS_READ},
        {"write", EFA_HAS_WRITE},
        {"rnr_retry", EFA_HAS_RNR_RETRY},
        {"notifications", EFA_HAS_NOTIFICATIONS},
    };
    for (size_t at = 0; at < COUNT(flushes); at++) {
        if (strcmp(name, "flush") == 0 && strcmp(value, flushes[at]) == 0) return device->efa.flushes = at, NULL;
    }
    for (size_t at = 0; at < COUNT(capabilities); at++) {
        if (strcmp(name, "lacks") == 0 && strcmp(value, capabilities[at].name) == 0)
            return device->efa.lacks |= capabilities[at].bit, NULL;
    }
    if (strcmp(name, "generation") == 0 && strcmp(value, "first") == 0)
        return device->efa.first_generation = true, NULL;
    bool is_number = *value && !value[strspn(value, "0123456789")];
    if (strcmp(name, "timeouts") == 0 && is_number) return device->efa.timeouts = strtoul(value, NULL, 10), NULL;
    if (strcmp(name, "status") == 0 && is_number) return device->efa.status = strtoul(value, NULL, 10), NULL;
    return "EFA's settings are 'flush destroy|error|never', 'lacks read|write|rnr_retry|notifications', "
           "'generation first', 'timeouts COUNT', 'status CODE' and 'guid NUMBER'";
}
