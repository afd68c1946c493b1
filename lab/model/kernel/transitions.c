// The states and attributes of queue pairs.
#include "../card/card.h"
#include "uverbs.h"

struct attributes {
    uint32_t required, optional;
};

static uint32_t when(bool condition, uint32_t mask) { return condition ? mask : 0; }

// What a change of state must and may come with, by the InfiniBand specification. False if there is no such change.
// The driver has no way into the drained state, and the model has no alternate paths.
static bool find_transition(enum ibv_qp_type type, enum ibv_qp_state from, enum ibv_qp_state to,
                            struct attributes *takes) {
    bool datagram = type == IBV_QPT_UD;
    bool requester = type == IBV_QPT_RC || type == IBV_QPT_XRC_SEND;
    bool responder = type == IBV_QPT_RC || type == IBV_QPT_XRC_RECV;
    uint32_t rights = datagram ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS, initial = rights | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
    *takes = (struct attributes){0};
    switch (to) {
    case IBV_QPS_RESET: return true;
    case IBV_QPS_ERR: return from != IBV_QPS_RESET;
    case IBV_QPS_INIT:
        *takes = (struct attributes){when(from == IBV_QPS_RESET, initial), initial};
        return from == IBV_QPS_RESET || from == IBV_QPS_INIT;
    case IBV_QPS_RTR:
        takes->required = when(!datagram, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) |
                          when(responder, IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
        takes->optional = rights | IBV_QP_PKEY_INDEX;
        return from == IBV_QPS_INIT;
    case IBV_QPS_RTS:
        takes->required = when(from == IBV_QPS_RTR,
                               IBV_QP_SQ_PSN | when(requester || responder, IBV_QP_TIMEOUT) |
                                   when(requester, IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
        takes->optional =
            rights | IBV_QP_CUR_STATE | when(!datagram, IBV_QP_PATH_MIG_STATE) | when(responder, IBV_QP_MIN_RNR_TIMER);
        return from == IBV_QPS_RTR || from == IBV_QPS_RTS || from == IBV_QPS_SQE;
    default: return false;
    }
}

bool is_transition(enum ibv_qp_type type, enum ibv_qp_state from, enum ibv_qp_state to, uint32_t mask) {
    struct attributes takes;
    return find_transition(type, from, to, &takes) && (mask & takes.required) == takes.required &&
           !(mask & ~(takes.required | takes.optional | IBV_QP_STATE));
}

static int check_values(const struct qp *qp, const struct ib_uverbs_modify_qp *in) {
#define GIVEN(flag) (in->attr_mask & IBV_QP_##flag)
    if (GIVEN(PORT) && in->port_num != 1) return EINVAL;
    if (GIVEN(PKEY_INDEX) && in->pkey_index != 0) return EINVAL;
    if (GIVEN(QKEY) && in->qkey >> 31) return EPERM;
    if (GIVEN(PATH_MTU) && (in->path_mtu < IBV_MTU_256 || in->path_mtu > IBV_MTU_4096)) return EINVAL;
    if (GIVEN(MAX_QP_RD_ATOMIC) && in->max_rd_atomic > MAX_READS) return EINVAL;
    if (GIVEN(MAX_DEST_RD_ATOMIC) && in->max_dest_rd_atomic > MAX_READS) return EINVAL;
    return GIVEN(AV) ? check_destination(qp->device, &in->dest) : 0;
}

// Each is cut to the width of its field in the card's context.
static void keep_values(struct ib_uverbs_query_qp_resp *attr, const struct ib_uverbs_modify_qp *in) {
    if (GIVEN(AV)) attr->dest = in->dest;
    if (GIVEN(PORT)) attr->port_num = in->port_num;
    if (GIVEN(QKEY)) attr->qkey = in->qkey;
    if (GIVEN(ACCESS_FLAGS)) attr->qp_access_flags = in->qp_access_flags;
    if (GIVEN(PATH_MTU)) attr->path_mtu = in->path_mtu;
    if (GIVEN(DEST_QPN)) attr->dest_qp_num = in->dest_qp_num & 0xffffff;
    if (GIVEN(RQ_PSN)) attr->rq_psn = in->rq_psn & 0xffffff;
    if (GIVEN(SQ_PSN)) attr->sq_psn = in->sq_psn & 0xffffff;
    if (GIVEN(TIMEOUT)) attr->timeout = in->timeout & 31;
    if (GIVEN(MIN_RNR_TIMER)) attr->min_rnr_timer = in->min_rnr_timer & 31;
    if (GIVEN(RETRY_CNT)) attr->retry_cnt = in->retry_cnt & 7;
    if (GIVEN(RNR_RETRY)) attr->rnr_retry = in->rnr_retry & 7;
    if (GIVEN(MAX_QP_RD_ATOMIC)) attr->max_rd_atomic = in->max_rd_atomic;
    if (GIVEN(MAX_DEST_RD_ATOMIC)) attr->max_dest_rd_atomic = in->max_dest_rd_atomic;
}

int modify_qp(struct command *command) {
    // The plain form is the start of the extended one.
    const struct ib_uverbs_modify_qp *in = command->in;
    const struct mlx5_ib_modify_qp *driver = command->driver_in;
    struct qp *qp = qp_get(command->context, in->qp_handle);
    if (!qp) return EINVAL;
    enum ibv_qp_state to = GIVEN(STATE) ? in->qp_state : qp->state;
    if (GIVEN(ALT_PATH)) return EOPNOTSUPP;
    if (qp->device->failed && to != IBV_QPS_ERR && to != IBV_QPS_RESET) return ENOLINK;

    if (!is_transition(qp->type, qp->state, to, in->attr_mask)) return EINVAL;
    int error = check_values(qp, in);
    if (error) return error;
    keep_values(&qp->attr, in);
    if (to == IBV_QPS_RESET) qp_reset(qp);
    qp->state = to;

    if (driver->ece_options) qp->ece = driver->ece_options;
    ((struct ib_uverbs_ex_modify_qp_resp *)command->out)->response_length = sizeof(struct ib_uverbs_ex_modify_qp_resp);
    *(struct mlx5_ib_modify_qp_resp *)command->driver_out = (struct mlx5_ib_modify_qp_resp){
        .response_length = sizeof(struct mlx5_ib_modify_qp_resp), .ece_options = qp->ece};
    return 0;
}

int query_qp(struct command *command) {
    const struct ib_uverbs_query_qp *in = command->in;
    struct ib_uverbs_query_qp_resp *out = command->out;
    const struct qp *qp = qp_get(command->context, in->qp_handle);
    if (!qp) return EINVAL;
    *out = qp->attr;
    out->qp_state = out->cur_qp_state = qp->state;
    out->qp_access_flags = qp_rights(qp);
    // The card keeps their logarithms, so a depth of 0 reads as 1.
    out->max_rd_atomic = power_of_two_from(out->max_rd_atomic);
    out->max_dest_rd_atomic = power_of_two_from(out->max_dest_rd_atomic);
    if (qp->type == IBV_QPT_UD && qp->state != IBV_QPS_RESET) out->path_mtu = IBV_MTU_4096;
    return 0;
}
