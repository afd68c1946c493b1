// The sends of baseline.c through ibv_wr_*: the least that any program can spend on a provider that has them.

MEASURED void cost_post_send(void) {
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(sender);
    for (int i = 0; i < DEPTH; i++) {
        ibv_wr_start(qp);
        qp->wr_id = i;
        qp->wr_flags = IBV_SEND_SIGNALED;
        ibv_wr_send(qp);
        ibv_wr_set_sge(qp, mr->lkey, (uintptr_t)memory + i * SIZE, SIZE);
        CHECK(!ibv_wr_complete(qp));
    }
}

MEASURED void cost_post_write_batch(void) {
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(sender);
    for (int first = 0; first < DEPTH; first += BATCH) {
        ibv_wr_start(qp);
        for (int i = 0; i < BATCH; i++) {
            qp->wr_id = first + i;
            qp->wr_flags = i == BATCH - 1 ? IBV_SEND_SIGNALED : 0;
            ibv_wr_rdma_write(qp, mr->rkey, (uintptr_t)memory + WRITE_AT);
            ibv_wr_set_sge(qp, mr->lkey, (uintptr_t)memory + (first + i) * SIZE, SIZE);
        }
        CHECK(!ibv_wr_complete(qp));
    }
}

// rdma_create_ep makes a queue pair without ibv_wr_*, so the connecting side makes its own.
static int create_ep_with_wr(struct rdma_cm_id **id, struct rdma_addrinfo *found, struct ibv_qp_init_attr *attr) {
    if (found->ai_flags & RAI_PASSIVE) return rdma_create_ep(id, found, NULL, attr);
    CHECK(!rdma_create_ep(id, found, NULL, NULL));
    struct ibv_qp_init_attr_ex ex = {.cap = attr->cap, .qp_type = attr->qp_type, .pd = (*id)->pd,
                                     .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
                                     .send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE};
    if (rdma_create_qp_ex(*id, &ex) && errno == EOPNOTSUPP) exit(3);
    return (*id)->qp ? 0 : -1;
}
#define rdma_create_ep(id, found, pd, attr) create_ep_with_wr(id, found, attr)
