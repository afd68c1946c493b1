// The card. It knows the programs' requests only from the rings and doorbell records that the provider writes.
#pragma once
#include "../objects.h"

// The outcome of a step is 0, one of the MLX5_CQE_SYNDROME_ values, or one of these.
enum { NO_ANSWER = -1, NOT_READY = -2 };

// A request moves this much at a time, so other calls can come between the parts of a long one.
enum { BURST = 128 * 1024 };

// A run of packets of one message, from a requester to a responder. A READ's or an atomic's answer goes in `data`.
struct packet {
    struct device *from;
    uint32_t source_qp;
    struct ib_uverbs_qp_dest path;
    enum ibv_qp_type type;
    enum ibv_mtu mtu;
    uint32_t destination_qp, psn, opcode, srq_number, qkey, rkey;
    __be32 immediate; // Or the key to invalidate.
    bool solicited;
    uint64_t address, compare, swap_or_add;
    uint64_t offset, length, total; // Its part of the message.
    uint8_t rnr_timer;              // Of a NOT_READY answer.
    char data[];
};

static inline bool is_send(uint32_t opcode) {
    return opcode == MLX5_OPCODE_SEND || opcode == MLX5_OPCODE_SEND_IMM || opcode == MLX5_OPCODE_SEND_INVAL;
}
static inline bool is_write(uint32_t opcode) {
    return opcode == MLX5_OPCODE_RDMA_WRITE || opcode == MLX5_OPCODE_RDMA_WRITE_IMM;
}
static inline bool is_atomic(uint32_t opcode) {
    return opcode == MLX5_OPCODE_ATOMIC_CS || opcode == MLX5_OPCODE_ATOMIC_FA;
}
// Whether the data goes to the requester.
static inline bool is_fetch(uint32_t opcode) { return opcode == MLX5_OPCODE_RDMA_READ || is_atomic(opcode); }
static inline bool is_reliable(enum ibv_qp_type type) { return type != IBV_QPT_UC && type != IBV_QPT_UD; }
static inline uint32_t psn_after(const struct packet *packet) {
    return (packet->psn + MAX(howmany(packet->length, mtu_bytes(packet->mtu)), 1)) & 0xffffff;
}

// card.c

void qp_reset(struct qp *qp);
// The remote rights that are in force.
uint32_t qp_rights(const struct qp *qp);

// clock.c

// Sets the clock's register, and returns it.
uint64_t clock_tick(void);

// doorbells.c

struct doorbell doorbell_watch(struct process *process, uint64_t address);
void doorbell_unwatch(struct doorbell *doorbell);
// Copies all of a process's records at once.
void doorbells_scan(struct process *process);
// A word as it was at the last scan. It only says that a look is worth while.
uint32_t doorbell_hint(const struct doorbell *doorbell, int word);
// False if the process has ended.
bool doorbell_read(const struct doorbell *doorbell, int word, uint32_t *value);

// keys.c

// Who reaches memory: the domain decides, and for a window of type 2 the queue pair too.
struct accessor {
    const struct object *pd;
    const struct qp *qp;
};
struct key *key_with_index(const struct device *device, uint32_t value);
// Whether the range may be used with these rights. With none, that is reading locally.
bool memory_allows(struct accessor accessor, uint32_t key, uint64_t address, uint64_t length, uint32_t rights);
// Writes `data` to the range, or reads it from there. False if that is not allowed.
bool memory_move(struct accessor accessor, uint32_t key, uint64_t address, void *data, uint64_t length, uint32_t rights,
                 bool writes);
void segments_parse(struct segments *segments, const void *from, size_t count);
// Writes `length` bytes of the list from `offset` on, or without `rights` reads them. With null `data` it only checks.
bool segments_move(struct accessor accessor, const struct segments *segments, uint64_t offset, void *data,
                   uint64_t length, uint32_t rights);

// completions.c

struct completion {
    struct mlx5_cqe64 entry; // The card fills in the rest.
    int kind, syndrome;
    bool solicited;
    const void *data; // That travels in the entry, or null.
};
void cq_start(struct cq *cq);
// The most bytes of a message that can travel in an entry.
static inline uint32_t cq_scatter_limit(const struct cq *cq) { return cq->entry_size / 2; }
void cq_push(struct cq *cq, struct completion completion);
// Goes on in another ring. False if that cannot hold the entries that are waiting.
bool cq_move(struct cq *cq, uint64_t ring, uint32_t entries);
bool cq_notify(struct cq *cq);

// entries.c

// Copies the next entry of the send queue into `qp->request`. False if there is none.
bool request_fetch(struct qp *qp);

// requester.c

bool requester_run(struct qp *qp);
// Acts on what the responder said to the present request's packet.
void requester_hear(struct qp *qp, const struct packet *packet, int outcome);
// Ends the present request as if nobody had answered any of its retries.
void requester_give_up(struct qp *qp);

// fabric.c

// Carries a packet to its responders, and returns their answer.
int fabric_deliver(struct packet *packet);
// Keeps a copy of the packet on the wire, and returns that.
struct packet *fabric_hold(const struct packet *packet);
// Lets the packets of a queue pair, or with NO_QP those of all, arrive.
void fabric_release(const struct device *from, uint32_t qp_number);
uint32_t fabric_held(const struct device *from);

// responder.c

int responder_take(struct qp *qp, struct packet *packet);

// datagrams.c

void datagram_take(struct qp *qp, struct packet *packet);

// receives.c

// Takes the next receive of the queue pair's own ring, or of `srq`. False if none is posted.
bool receive_claim(struct qp *qp, struct srq *srq);
// A receive's keys are of its queue's domain. A peer's are of the queue pair's, or on XRC of the shared queue's.
struct accessor receive_accessor(const struct qp *qp, const struct srq *srq);
struct accessor remote_accessor(const struct qp *qp, const struct srq *srq);
struct cq *receive_cq(const struct qp *qp);
void receive_complete(struct qp *qp, struct completion completion);
// Ends the claimed receive with an error, and fails the queue pair.
void receive_fail(struct qp *qp, int syndrome);
bool receives_flush(struct qp *qp);

// windows.c

// Carries out the present request, which binds or invalidates a window.
int window_change(struct qp *qp);
bool window_invalidate_remotely(struct accessor accessor, uint32_t value);
