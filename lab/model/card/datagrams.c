// Receiving datagrams. The first 40 bytes of each receive are for the packet's routing header.
#include <netinet/ip.h>

#include "card.h"

enum { HEADER = sizeof(struct ibv_grh), TRANSPORT_OVERHEAD = 12 + 8 + 4, UDP_OVERHEAD = 8 };

static uint16_t checksum(const struct iphdr *header) {
    uint16_t words[sizeof *header / 2];
    uint32_t sum = 0;
    memcpy(words, header, sizeof words);
    for (size_t at = 0; at < COUNT(words); at++) sum += words[at];
    sum = (sum & 0xffff) + (sum >> 16);
    return ~(sum + (sum >> 16));
}

// Writes the header as the card does, and returns where in the 40 bytes it starts.
static size_t write_header(const struct packet *packet, char bytes[HEADER]) {
    const struct ib_uverbs_qp_dest *path = &packet->path;
    const struct gid_entry *source = &packet->from->gids[path->sgid_index];
    bool over_udp = source->type == IBV_GID_TYPE_ROCE_V2;
    uint16_t length = roundup(packet->length, 4) + TRANSPORT_OVERHEAD + (over_udp ? UDP_OVERHEAD : 0);
    if (over_udp && is_ipv4(&source->gid)) {
        struct iphdr header = {
            .version = 4,
            .ihl = 5,
            .tos = path->traffic_class,
            .tot_len = htobe16(sizeof header + length),
            .frag_off = htobe16(IP_DF),
            .ttl = path->hop_limit,
            .protocol = IPPROTO_UDP,
        };
        memcpy(&header.saddr, &source->gid.s6_addr[12], 4);
        memcpy(&header.daddr, &path->dgid[12], 4);
        header.check = checksum(&header);
        memcpy(bytes + HEADER - sizeof header, &header, sizeof header);
        return HEADER - sizeof header;
    }
    enum { INFINIBAND_TRANSPORT = 0x1b };
    struct ibv_grh header = {
        .version_tclass_flow = htobe32(6u << 28 | path->traffic_class << 20 | path->flow_label),
        .paylen = htobe16(length),
        .next_hdr = over_udp ? IPPROTO_UDP : INFINIBAND_TRANSPORT,
        .hop_limit = path->hop_limit,
    };
    memcpy(&header.sgid, &source->gid, sizeof header.sgid);
    memcpy(&header.dgid, path->dgid, sizeof header.dgid);
    memcpy(bytes, &header, sizeof header);
    return 0;
}

void datagram_take(struct qp *qp, struct packet *packet) {
    bool ready = qp->state >= IBV_QPS_RTR && qp->state != IBV_QPS_ERR;
    if (!ready || packet->qkey != qp->attr.qkey || !receive_claim(qp, qp->srq)) return;
    const struct segments *segments = &qp->receive.segments;
    struct accessor accessor = receive_accessor(qp, qp->srq);
    if (HEADER + packet->length > segments->length) return receive_fail(qp, MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR);

    char header[HEADER];
    size_t start = packet->path.is_global ? write_header(packet, header) : HEADER;
    if (!segments_move(accessor, segments, start, header + start, HEADER - start, IBV_ACCESS_LOCAL_WRITE) ||
        !segments_move(accessor, segments, HEADER, packet->data, packet->length, IBV_ACCESS_LOCAL_WRITE)) {
        return receive_fail(qp, MLX5_CQE_SYNDROME_LOCAL_PROT_ERR);
    }
    bool immediate = packet->opcode == MLX5_OPCODE_SEND_IMM;
    struct mlx5_cqe64 entry = {
        .slid = htobe16(packet->from->lid),
        .flags_rqpn = htobe32(!!packet->path.is_global << 28 | packet->path.sl << 24 | packet->source_qp),
        .imm_inval_pkey = immediate ? packet->immediate : 0,
        .byte_cnt = htobe32(HEADER + packet->length),
    };
    int kind = immediate ? MLX5_CQE_RESP_SEND_IMM : MLX5_CQE_RESP_SEND;
    receive_complete(qp, (struct completion){entry, kind, .solicited = packet->solicited});
}
