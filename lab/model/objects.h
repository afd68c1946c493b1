// The verbs objects. The kernel's side creates and changes them, and the card's side works on them.
#pragma once
#include <rdma/mlx5-abi.h>

#include "model.h"

// The limits are typical of a ConnectX-6. They were not read off a card.
enum {
    MAX_OBJECTS = 1 << 18, // Of each kind.
    MAX_DEPTH = 32768,
    MAX_CQ_ENTRIES = 1 << 22,
    MAX_SEND_ENTRY = 1024,
    MAX_RECV_ENTRY = 512,
    MAX_READS = 16,
    MAX_MESSAGE = 1 << 30,
    MAX_MODERATION_PERIOD = 4095,
    COMPLETION_VECTORS = 4,
    CLOCK_KILOHERTZ = 156250,
    NULL_KEY = 0x700, // Of the region that discards what is written to it, and reads as zeros.
    NO_QP = 0xffffff,
};

// An open device.
struct context {
    struct device *device;
    struct process *process;
    struct file *events;
    struct table handles;
    uint32_t number;
    bool disassociated;
};

// A context that is closed destroys its objects in this order.
enum kind {
    KIND_MW,
    KIND_QP,
    KIND_OPENED_QP,
    KIND_SRQ,
    KIND_CQ,
    KIND_MR,
    KIND_AH,
    KIND_XRCD,
    KIND_PD,
    KIND_UAR,
    KINDS
};

// The first member of every object.
struct object {
    enum kind kind;
    struct context *context;
    uint32_t handle;
    uint32_t users; // While other objects refer to it, it cannot be destroyed.
    uint64_t user_handle;
    uint32_t async_events_reported;
    void (*release)(struct object *object);
};

// A region or a window, as the card sees it.
struct key {
    struct object object;
    struct object *pd;
    uint32_t value, access;
    uint64_t iova, length;

    // A region: where its bytes are.
    uint64_t start;
    char *dmabuf; // The model's own mapping of the whole buffer.
    size_t dmabuf_size;
    bool pinned;
    uint64_t prefetched; // Bytes.

    // A window: its bytes are at `start` under the key `region`.
    enum ibv_mw_type window_type;
    bool unbound;
    uint32_t region, qp_number;
};

static inline bool key_covers(const struct key *key, uint64_t address, uint64_t length) {
    return address >= key->iova && length <= key->length && address - key->iova <= key->length - length;
}

// Two big-endian words in the program's memory, by which it tells the card how far it has got.
struct doorbell {
    struct process *process;
    struct doorbell_page *page;
    uint64_t address;
};

struct cq {
    struct object object;
    uint32_t number;
    uint64_t ring;
    uint32_t entries, entry_size;
    struct doorbell doorbell;
    struct file *channel;
    uint32_t events_reported;
    bool ignores_overrun, overrun;

    uint32_t produced, consumed;
    uint32_t solicited;  // What `produced` was just after the last solicited or failed completion.
    uint32_t events;     // How many it has raised. An arming counts only if it knows of them all.
    uint64_t event_owed; // Since when moderation has held an event back, or 0.
    struct ib_uverbs_cq_moderation moderation;
};

struct xrc_domain {
    uint64_t file_system, inode; // Of the file that names it, or 0.
    struct device *device;
    uint32_t number, handles;
};

struct xrcd {
    struct object object;
    struct xrc_domain *domain;
};

// A ring of receives: a queue pair's own, or a shared one.
struct receives {
    uint64_t ring;
    uint32_t entries, shift;
    uint16_t taken, posted;
};

struct srq {
    struct object object;
    uint32_t number, user_index, limit, max_sge;
    struct object *pd;
    struct xrcd *xrcd;
    struct cq *cq; // Of an XRC queue.
    struct doorbell doorbell;
    struct receives receives;
    uint16_t head; // The entries form a linked list.
};

// The data segments of an entry, in the host's byte order.
struct segments {
    uint32_t count;
    uint64_t length;
    struct ibv_sge list[MAX_SEND_ENTRY / 16];
};

// The receive that an arriving message has claimed.
struct receive {
    bool claimed;
    struct srq *srq;
    uint16_t index;
    struct segments segments;
};

// The entry of the send queue that is being carried out.
struct request {
    bool fetched;
    _Alignas(16) char bytes[MAX_SEND_ENTRY]; // A copy, since an entry can wrap around the ring's end.
    uint32_t size, opcode, srq_number;
    const struct mlx5_wqe_av *address;
    const struct mlx5_wqe_raddr_seg *remote;
    const struct mlx5_wqe_atomic_seg *operands;
    const char *inline_data;
    struct segments segments;
    uint64_t done; // Bytes.
    uint32_t retries, rnr_retries;
    uint64_t resume_at;
    bool timed_out;
    struct packet *held;
};

struct qp {
    struct object object; // An XRC receiver's has no context: each of its users has a `struct opened_qp`.
    struct device *device;
    uint32_t number, user_index, ece;
    enum ibv_qp_type type;
    enum ibv_qp_state state;
    struct ib_uverbs_query_qp_resp attr;
    struct object *pd;
    struct xrc_domain *domain;
    struct cq *send_cq, *recv_cq;
    struct srq *srq;
    struct doorbell doorbell;
    bool scatters_receives, scatters_reads, blocks_own_multicast, has_signatures;
    bool cut, held; // By a test's order.

    uint64_t send_ring;
    uint32_t send_blocks;
    // In blocks of 64 bytes. The program may reuse those before `reported`, which a completion has told it of.
    uint16_t reported, fetched, posted;
    struct request request;

    struct receives receives;
    struct receive receive;
    bool established, last_wqe_reached;
};

struct opened_qp {
    struct object object;
    struct qp *qp;
    struct xrcd *xrcd;
};

// A queue pair's membership of a multicast group.
struct attachment {
    uint32_t number;
    struct qp *qp;
    uint8_t gid[16];
};

// Raises an asynchronous event of an object's.
void object_raise(struct object *object, enum ibv_event_type type);
// Raises an event of the device or its port, in every context.
void device_raise(struct device *device, enum ibv_event_type type);
