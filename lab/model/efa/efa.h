// AWS's Elastic Fabric Adapter: the commands of its kernel driver, and the card. Regions, domains, handles and event
// channels are those of the rest of the model.
#pragma once
#include "../card/card.h"
#include "../kernel/uverbs.h"
#include "hooks.h"
#include "layouts.h"

// The firmware decides these, and they were not read off a card.
enum {
    EFA_MAX_QPS = 256,
    EFA_MAX_REGIONS = 16000, // A key has 24 bits.
    EFA_MAX_CQ_ENTRIES = 32768,
    EFA_MIN_SEND_DEPTH = 32,
    EFA_MAX_SEND_DEPTH = 4096,
    EFA_MAX_RECV_DEPTH = 32768,
    EFA_MAX_SEND_SGE = 2,
    EFA_MAX_RECV_SGE = 3,
    EFA_MAX_INLINE = 32,
    EFA_MAX_BATCH = 16,
    EFA_MAX_SEND = 8928,
    EFA_MAX_RDMA = 1 << 30,
    EFA_RETRY_FOR_EVER = 7,
};

// Memory of the driver's or the card's, which the provider maps with `key` plus an offset.
struct efa_memory {
    char *bytes;
    size_t size;
    uint64_t key;
};

// Handles of one domain with the same GID share this, and its number.
struct efa_address {
    uint32_t number, handles;
    struct object *pd;
    struct device *peer;
};

struct efa_cq {
    struct cq cq;
    struct efa_memory memory; // The doorbell's page, and then the rings.
    uint32_t rings, produced[2];
    uint16_t consumed; // As the doorbell last said.
    bool with_source_gid;
};

// A work request that the card has copied from the send ring, and not yet finished.
struct efa_request {
    struct efa_request *next;
    struct efa_qp *qp;
    struct efa_send_entry entry;
    uint64_t length, left; // Bytes.
    uint64_t resume_at, deadline;
    uint32_t rnr_retries;
    struct efa_packet *held;
    bool ended;
};

// A completion that the card has not yet written.
struct efa_report {
    struct efa_report *next;
    struct efa_completion entry;
    uint64_t due;
};

struct efa_qp {
    struct qp qp;
    struct efa_memory memory; // Two pages with a doorbell each, and then the rings.
    uint32_t send_entries, send_entry_size, recv_entries;
    char *send_ring;
    struct efa_recv_entry *recv_ring;
    uint32_t fetched, taken; // Entries of each ring, since the last reset.
    struct efa_request *requests;
    struct efa_report *reports;
};

enum { EFA_SEND_DOORBELL = 0, EFA_RECV_DOORBELL = LARGEST_PAGE };

// A SEND, or a part of a READ or a WRITE.
struct efa_packet {
    struct efa_packet *next;
    struct efa_request *request; // Null once nobody waits for the answer.
    struct device *from, *to;
    enum ibv_qp_type type;
    uint32_t source_qp;
    struct efa_send_entry entry;
    uint64_t offset, length, total;
    char data[];
};

// commands.c

uint32_t efa_capabilities(const struct device *device);
// The first generation has a ring for send queues and one for receive queues. Later ones have one for both.
static inline uint32_t efa_rings_per_cq(const struct device *device) { return device->efa.first_generation ? 2 : 1; }

// addresses.c

int efa_create_ah(struct command *command);
struct efa_address *efa_address_of(const struct object *pd, const struct device *peer);

// queues.c

int efa_create_cq(struct command *command);
int efa_create_qp(struct command *command);
int efa_modify_qp(struct command *command);
int efa_query_qp(struct command *command);

// mappings.c

struct efa_memory efa_memory_create(size_t size);
void efa_memory_destroy(struct efa_memory *memory);
static inline uint32_t efa_doorbell(const struct efa_memory *memory, size_t offset) {
    return __atomic_load_n((uint32_t *)(memory->bytes + offset), __ATOMIC_ACQUIRE);
}

// completions.c

// When something that is ready now takes its next step. It is this that mixes up the order.
uint64_t efa_soon(void);
void efa_report(struct efa_qp *qp, struct efa_completion entry);
// Writes the completions that are due, or with `all` every one.
bool efa_reports_write(struct efa_qp *qp, bool all);
bool efa_cq_notify(struct efa_cq *cq);

// requester.c

bool efa_requester_run(struct efa_qp *qp);
void efa_requester_hear(struct efa_request *request, const struct efa_packet *packet, enum efa_status answer);
void efa_request_end(struct efa_request *request, enum efa_status status);
// Ends every request that has been posted.
bool efa_requests_end(struct efa_qp *qp, enum efa_status status);
// Forgets every request, and every completion that has not been written.
void efa_requests_forget(struct efa_qp *qp);

// responder.c

enum efa_status efa_responder_take(struct efa_qp *qp, struct efa_packet *packet);
bool efa_receives_flush(struct efa_qp *qp);

// wire.c

enum efa_status efa_deliver(struct efa_packet *packet);
// Keeps a copy of the packet on the wire, and returns that.
struct efa_packet *efa_hold(const struct efa_packet *packet);

// card.c

// Ends all requests and receives, and writes their completions.
bool efa_flush(struct efa_qp *qp);
