/* The part of a program that is still in C. Functions that return int give a negative number on failure. */

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <string.h>
#include <time.h>

/* One end of a connection, not yet connected. */
struct side {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct rdma_event_channel *events;
    struct rdma_cm_id *id;
};

int side_open(struct side *side, const char *name)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    if (!devices)
        return -1;
    side->context = NULL;
    for (struct ibv_device **device = devices; *device; device++)
        if (strcmp(ibv_get_device_name(*device), name) == 0)
            side->context = ibv_open_device(*device);
    ibv_free_device_list(devices);

    if (!side->context || !(side->pd = ibv_alloc_pd(side->context)))
        return -2;
    if (!(side->channel = ibv_create_comp_channel(side->context)))
        return -3;
    if (!(side->cq = ibv_create_cq(side->context, 64, NULL, side->channel, 0)))
        return -4;
    struct ibv_qp_init_attr init = {
        .send_cq = side->cq,
        .recv_cq = side->cq,
        .cap = { .max_send_wr = 4, .max_recv_wr = 4, .max_send_sge = 1, .max_recv_sge = 1 },
        .qp_type = IBV_QPT_RC,
    };
    if (!(side->qp = ibv_create_qp(side->pd, &init)))
        return -5;
    if (!(side->events = rdma_create_event_channel()))
        return -6;
    return rdma_create_id(side->events, &side->id, NULL, RDMA_PS_TCP) ? -7 : 0;
}

int side_close(struct side *side)
{
    if (rdma_destroy_id(side->id))
        return -1;
    rdma_destroy_event_channel(side->events);
    if (ibv_destroy_qp(side->qp) || ibv_destroy_cq(side->cq) || ibv_destroy_comp_channel(side->channel))
        return -2;
    return ibv_dealloc_pd(side->pd) || ibv_close_device(side->context) ? -3 : 0;
}

struct ibv_mr *side_register(struct ibv_pd *pd, void *bytes, size_t length, int peers_may_read)
{
    return ibv_reg_mr(pd, bytes, length, IBV_ACCESS_LOCAL_WRITE | (peers_may_read ? IBV_ACCESS_REMOTE_READ : 0));
}

int side_deregister(struct ibv_mr *mr)
{
    return ibv_dereg_mr(mr) ? -1 : 0;
}

struct ibv_ah *side_create_ah(struct ibv_pd *pd, int gid_index)
{
    struct ibv_port_attr port;
    struct ibv_ah_attr path = { .port_num = 1, .is_global = 1, .grh = { .sgid_index = gid_index, .hop_limit = 1 } };
    if (ibv_query_port(pd->context, 1, &port) || ibv_query_gid(pd->context, 1, gid_index, &path.grh.dgid))
        return NULL;
    path.dlid = port.lid;
    return ibv_create_ah(pd, &path);
}

int side_post_recv(struct ibv_qp *qp, struct ibv_mr *mr, uint64_t wr_id)
{
    struct ibv_sge sge = { .addr = (uintptr_t)mr->addr, .length = mr->length, .lkey = mr->lkey };
    struct ibv_recv_wr wr = { .wr_id = wr_id, .sg_list = &sge, .num_sge = 1 }, *bad;
    return ibv_post_recv(qp, &wr, &bad) ? -1 : 0;
}

/* Sends the whole region, or with `to` writes it to the start of that one. */
int side_post_send(struct ibv_qp *qp, struct ibv_mr *mr, const struct ibv_mr *to, uint64_t wr_id)
{
    struct ibv_sge sge = { .addr = (uintptr_t)mr->addr, .length = mr->length, .lkey = mr->lkey };
    struct ibv_send_wr wr = {
        .wr_id = wr_id, .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED,
    }, *bad;
    if (to) {
        wr.opcode = IBV_WR_RDMA_WRITE;
        wr.wr.rdma.remote_addr = (uintptr_t)to->addr;
        wr.wr.rdma.rkey = to->rkey;
    }
    return ibv_post_send(qp, &wr, &bad) ? -1 : 0;
}

/* The wr_id of the next completion, which must be a success and come within 30 s. */
int side_poll(struct ibv_cq *cq)
{
    for (time_t deadline = time(NULL) + 30; time(NULL) < deadline;) {
        struct ibv_wc wc;
        int count = ibv_poll_cq(cq, 1, &wc);
        if (count)
            return count == 1 && wc.status == IBV_WC_SUCCESS ? (int)wc.wr_id : -1;
    }
    return -2;
}
