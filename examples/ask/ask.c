/* Sends a text over a reliable connection and prints the answer. docs/porting.md turns it into main.rs.
 *
 *     cc ask.c -o ask -lrdmacm -libverbs && ./ask 192.0.2.1 7471 hello
 */

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <rdma/rdma_cma.h>

#define CHECK(ok) do { if (!(ok)) { perror(#ok); exit(1); } } while (0)

int main(int argc, char **argv)
{
    if (argc != 4) {
        fputs("usage: ask HOST PORT TEXT\n", stderr);
        return 1;
    }
    const char *host = argv[1], *port = argv[2], *text = argv[3];

    struct rdma_addrinfo hints = { .ai_port_space = RDMA_PS_TCP }, *info;
    struct rdma_cm_id *id;
    CHECK(!rdma_getaddrinfo(host, port, &hints, &info));
    CHECK(!rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
    CHECK(!rdma_resolve_addr(id, NULL, info->ai_dst_addr, 10000));
    CHECK(!rdma_resolve_route(id, 10000));

    struct ibv_pd *pd = ibv_alloc_pd(id->verbs);
    struct ibv_cq *cq = ibv_create_cq(id->verbs, 2, NULL, NULL, 0);
    struct ibv_qp_init_attr init = {
        .qp_type = IBV_QPT_RC, .send_cq = cq, .recv_cq = cq,
        .cap = { .max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1 },
    };
    CHECK(pd && cq && !rdma_create_qp(id, pd, &init));

    char *question = calloc(1, 512), *answer = question + 256;
    CHECK(question && strlen(text) <= 256);
    memcpy(question, text, strlen(text));
    struct ibv_mr *mr = ibv_reg_mr(pd, question, 512, IBV_ACCESS_LOCAL_WRITE);
    CHECK(mr);

    struct ibv_sge in = { .addr = (uintptr_t)answer, .length = 256, .lkey = mr->lkey };
    struct ibv_recv_wr recv = { .wr_id = 1, .sg_list = &in, .num_sge = 1 }, *bad_recv;
    CHECK(!ibv_post_recv(id->qp, &recv, &bad_recv));
    CHECK(!rdma_connect(id, NULL));
    struct ibv_sge out = { .addr = (uintptr_t)question, .length = strlen(text), .lkey = mr->lkey };
    struct ibv_send_wr send = {
        .wr_id = 2, .sg_list = &out, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED,
    }, *bad_send;
    CHECK(!ibv_post_send(id->qp, &send, &bad_send));

    for (int left = 2; left > 0; left--) {
        struct ibv_wc wc;
        int count;
        while ((count = ibv_poll_cq(cq, 1, &wc)) == 0)
            continue;
        CHECK(count == 1 && wc.status == IBV_WC_SUCCESS);
        if (wc.wr_id == 1) {
            for (uint32_t at = 0; at < wc.byte_len; at++)
                putchar(isprint((unsigned char)answer[at]) ? answer[at] : '.');
            putchar('\n');
        }
    }

    CHECK(!rdma_disconnect(id));
    rdma_destroy_qp(id);
    CHECK(!ibv_dereg_mr(mr) && !ibv_destroy_cq(cq) && !ibv_dealloc_pd(pd) && !rdma_destroy_id(id));
    rdma_freeaddrinfo(info);
    free(question);
}
