// The C yardstick for SRD on EFA: the work of baseline.c through ibv_wr_*, which alone can post a READ there.
//
// Every request is signalled, since EFA has no other kind. The batch is of READs, which every rdma-core has.
#include <err.h>
#include <infiniband/efadv.h>
#include <stdlib.h>
#include <unistd.h>

enum { DEPTH = 64, ROUNDS = 10, BATCH = 16, SIZE = 64, RECV_AT = 4096, READ_AT = 8192, MEMORY = 16384, QKEY = 1 };
#define MEASURED __attribute__((noinline))
#define CHECK(ok) ((ok) ? (void)0 : err(1, "%s", #ok))

static struct ibv_qp *sender, *receiver;
static struct ibv_qp_ex *poster;
static struct ibv_ah *ah;
static struct ibv_mr *mr;
static char *memory;

MEASURED void cost_post_recv(void) {
    for (int i = 0; i < DEPTH; i++) {
        struct ibv_sge sge = {(uintptr_t)memory + RECV_AT + i * SIZE, SIZE, mr->lkey};
        struct ibv_recv_wr wr = {.wr_id = i, .sg_list = &sge, .num_sge = 1}, *bad;
        CHECK(!ibv_post_recv(receiver, &wr, &bad));
    }
}

MEASURED void cost_post_send(void) {
    struct ibv_qp_ex *qp = poster;
    for (int i = 0; i < DEPTH; i++) {
        ibv_wr_start(qp);
        qp->wr_id = i;
        qp->wr_flags = IBV_SEND_SIGNALED;
        ibv_wr_send(qp);
        ibv_wr_set_ud_addr(qp, ah, receiver->qp_num, QKEY);
        ibv_wr_set_sge(qp, mr->lkey, (uintptr_t)memory + i * SIZE, SIZE);
        CHECK(!ibv_wr_complete(qp));
    }
}

MEASURED void cost_post_read_batch(void) {
    struct ibv_qp_ex *qp = poster;
    for (int first = 0; first < DEPTH; first += BATCH) {
        ibv_wr_start(qp);
        for (int i = first; i < first + BATCH; i++) {
            qp->wr_id = i;
            qp->wr_flags = IBV_SEND_SIGNALED;
            ibv_wr_rdma_read(qp, mr->rkey, (uintptr_t)memory + READ_AT);
            ibv_wr_set_ud_addr(qp, ah, receiver->qp_num, QKEY);
            ibv_wr_set_sge(qp, mr->lkey, (uintptr_t)memory + i * SIZE, SIZE);
        }
        CHECK(!ibv_wr_complete(qp));
    }
}

static inline void reap(struct ibv_cq *cq) {
    struct ibv_wc wc[BATCH];
    for (int expected = DEPTH, ready; expected > 0; expected -= ready) {
        CHECK((ready = ibv_poll_cq(cq, BATCH, wc)) > 0);
        for (int i = 0; i < ready; i++) CHECK(wc[i].status == IBV_WC_SUCCESS);
    }
}

// The empty statement keeps the compiler from merging two of these into one function.
MEASURED void cost_poll_send(void) { reap(sender->send_cq); }
MEASURED void cost_poll_recv(void) { reap(receiver->recv_cq); }
MEASURED void cost_poll_read_batch(void) {
    __asm__ volatile("");
    reap(sender->send_cq);
}

static struct ibv_qp *ready_qp(struct ibv_pd *pd) {
    struct ibv_qp_init_attr_ex init = {.send_cq = ibv_create_cq(pd->context, 2 * DEPTH, NULL, NULL, 0),
                                       .recv_cq = ibv_create_cq(pd->context, 2 * DEPTH, NULL, NULL, 0),
                                       .cap = {2 * DEPTH, 2 * DEPTH, 1, 1, 0},
                                       .qp_type = IBV_QPT_DRIVER,
                                       .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
                                       .pd = pd,
                                       .send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_READ};
    struct efadv_qp_init_attr srd = {.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD};
    struct ibv_qp *qp = efadv_create_qp_ex(pd->context, &init, &srd, sizeof srd);
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .qkey = QKEY, .port_num = 1};
    CHECK(qp && !ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
    CHECK(!ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RTR}, IBV_QP_STATE));
    CHECK(!ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RTS}, IBV_QP_STATE | IBV_QP_SQ_PSN));
    return qp;
}

int main(void) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_ah_attr path = {.is_global = 1, .port_num = 1};
    CHECK(devices && *devices && (context = ibv_open_device(*devices)) && (pd = ibv_alloc_pd(context)));
    CHECK(!ibv_query_gid(context, 1, 0, &path.grh.dgid) && (ah = ibv_create_ah(pd, &path)));
    sender = ready_qp(pd), receiver = ready_qp(pd), poster = ibv_qp_to_qp_ex(sender);
    CHECK(memory = calloc(1, MEMORY));
    CHECK(mr = ibv_reg_mr(pd, memory, MEMORY, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ));

    for (int round = 0; round < ROUNDS; round++) {
        cost_post_recv();
        cost_post_send();
        usleep(300000);
        cost_poll_send();
        cost_poll_recv();
        cost_post_read_batch();
        usleep(300000);
        cost_poll_read_batch();
    }
}
