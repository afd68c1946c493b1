// Writes one request straight into an mlx5 send queue, with the fault that its argument names, and prints its fate.
#include <err.h>
#include <infiniband/mlx5dv.h>
#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#define CHECK(ok) ((ok) ? (void)0 : err(2, "%s", #ok))

enum { PAGE = 4096, LENGTH = 100, SEGMENTS = 3 };

static struct ibv_qp *connected_to_itself(struct ibv_pd *pd, struct ibv_cq *cq) {
    struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .cap = {4, 4, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    struct ibv_qp *qp = ibv_create_qp(pd, &init);
    struct ibv_port_attr port;
    CHECK(qp && !ibv_query_port(pd->context, 1, &port));
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT,
        .port_num = 1,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
        .path_mtu = IBV_MTU_1024,
        .dest_qp_num = qp->qp_num,
        .ah_attr = {.dlid = port.lid, .port_num = 1},
    };
    CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    attr.qp_state = IBV_QPS_RTR;
    int path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | path | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attr.qp_state = IBV_QPS_RTS;
    int retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
    CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
    return qp;
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
#define FAULT(name) (strcmp(argv[1], name) == 0)
    struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
    CHECK(context);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct ibv_cq *cq = ibv_create_cq(context, 64, NULL, NULL, 0);
    struct ibv_qp *qp = connected_to_itself(pd, cq);
    char *source = mmap(NULL, 2 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *target = source + PAGE;
    int rights = IBV_ACCESS_LOCAL_WRITE | (FAULT("right") ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE);
    struct ibv_mr *from = ibv_reg_mr(FAULT("domain") ? ibv_alloc_pd(context) : pd, source, PAGE, 0);
    struct ibv_mr *to = ibv_reg_mr(pd, target, LENGTH - FAULT("bound"), rights);
    struct mlx5dv_qp rings = {0};
    CHECK(from && to && !mlx5dv_init_obj(&(struct mlx5dv_obj){.qp = {qp, &rings}}, MLX5DV_OBJ_QP));
    memset(source, 'x', LENGTH);
    if (FAULT("poisoned")) ASAN_POISON_MEMORY_REGION(source + LENGTH - 4, PAGE - LENGTH + 4);
    if (FAULT("unmapped")) munmap(source, PAGE);

    // With "slots", the ring is written once more than it has slots, though no completion has freed one.
    uint32_t count = FAULT("slots") ? rings.sq.wqe_cnt + 1 : 1;
    for (uint32_t index = 0; index < count; index++) {
        struct mlx5_wqe_ctrl_seg *control =
            (void *)((char *)rings.sq.buf + index % rings.sq.wqe_cnt * MLX5_SEND_WQE_BB);
        mlx5dv_set_ctrl_seg(control, index + FAULT("index"), FAULT("opcode") ? 0x3f : MLX5_OPCODE_RDMA_WRITE, 0,
                            qp->qp_num + FAULT("number"), FAULT("slots") ? 0 : MLX5_WQE_CTRL_CQ_UPDATE,
                            FAULT("short")  ? 1
                            : FAULT("long") ? 5
                                            : SEGMENTS,
                            0, 0);
        *(struct mlx5_wqe_raddr_seg *)(control + 1) =
            (struct mlx5_wqe_raddr_seg){htobe64((uintptr_t)target), htobe32(to->rkey ^ FAULT("rkey")), 0};
        mlx5dv_set_data_seg((void *)(control + 2),
                            FAULT("zero")     ? 0
                            : FAULT("inline") ? MLX5_INLINE_SEG | 60
                                              : LENGTH,
                            from->lkey ^ FAULT("lkey"), (uintptr_t)source);
        __atomic_store_n(&rings.dbrec[MLX5_SND_DBR], htobe32(index + 1), __ATOMIC_RELEASE);
    }
    struct ibv_wc done;
    while (ibv_poll_cq(cq, 1, &done) == 0) {}
    printf("%s, %zu bytes\n", ibv_wc_status_str(done.status), strlen(target));
}
