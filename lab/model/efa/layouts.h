// What the efa provider says to the kernel's driver and to the card. Older Linux headers lack some of these fields, and
// none has the card's descriptors. All numbers are little-endian.
#pragma once
#include <stdint.h>

// The driver's parts of commands.

struct efa_context_response {
    uint32_t comp_mask, commands_with_driver_parts;
    uint16_t rings_per_cq, inline_size;
    uint32_t max_send_ring_size;
    uint16_t max_batch, min_send_depth;
    uint32_t reserved;
};

enum {
    EFA_HAS_READ = 1 << 0,
    EFA_HAS_RNR_RETRY = 1 << 1,
    EFA_HAS_NOTIFICATIONS = 1 << 2,
    EFA_HAS_SOURCE_GID = 1 << 3,
    EFA_HAS_WRITE = 1 << 5,
};

struct efa_device_response {
    uint32_t comp_mask, max_send_depth, max_recv_depth;
    uint16_t max_send_sge, max_recv_sge;
    uint32_t max_rdma_size, capabilities;
};

// For a protection domain or an address handle.
struct efa_number_response {
    uint32_t comp_mask;
    uint16_t number;
};

enum { EFA_CQ_WITH_CHANNEL = 1 << 0, EFA_CQ_WITH_SOURCE_GID = 1 << 1 };

struct efa_cq_command {
    uint32_t comp_mask, entry_size;
    uint16_t rings;
    uint8_t flags;
};

struct efa_cq_response {
    uint32_t has_doorbell, reserved;
    uint64_t rings_key, rings_size;
    uint16_t number;
    uint32_t doorbell_offset;
    uint64_t doorbell_key;
};

struct efa_qp_command {
    uint32_t comp_mask, recv_ring_size, send_ring_size, driver_type;
    uint16_t flags;
};

struct efa_qp_response {
    uint32_t comp_mask, recv_doorbell_offset, send_doorbell_offset, send_ring_offset;
    uint64_t recv_ring_key, recv_ring_size, recv_doorbell_key, send_doorbell_key, send_ring_key;
    uint16_t send_cq_ring, recv_cq_ring;
};

// The card's descriptors.

enum efa_operation { EFA_SEND, EFA_READ, EFA_WRITE };

enum efa_status {
    EFA_OK = 0,
    EFA_FLUSHED = 1,
    EFA_UNSUPPORTED = 3,
    EFA_BAD_AH = 4,
    EFA_BAD_LKEY = 5,
    EFA_BAD_LENGTH = 6,
    EFA_REMOTE_BAD_ADDRESS = 7,
    EFA_REMOTE_BAD_QP = 9,
    EFA_REMOTE_NOT_READY = 10,
    EFA_REMOTE_BAD_LENGTH = 11,
    EFA_REMOTE_BAD_STATUS = 12,
    EFA_UNRESPONSIVE = 13,
    EFA_REMOTE_UNKNOWN_PEER = 14,
    EFA_NO_ANSWER = -1, // Not one of the card's: the packet was lost.
};

struct efa_buffer {
    uint32_t length, key;
    uint64_t address;
};

struct efa_send_entry {
    uint16_t id;
    uint8_t operation : 4, has_immediate : 1, is_inline : 1, extended : 1, is_meta : 1;
    uint8_t phase : 1, : 1, first : 1, last : 1, signalled : 1;
    uint16_t destination_qp;
    uint16_t length; // Of inline data, or else the number of buffers.
    uint32_t immediate;
    uint16_t ah, hints;
    uint32_t qkey;
    uint8_t reserved[12];
    // A READ or a WRITE has the remote range first. Inline data takes the place of the local buffers. Most queues have
    // entries of 64 bytes, which end after the second buffer.
    struct efa_buffer buffers[6];
};

// One segment of a receive.
struct efa_recv_entry {
    uint64_t address;
    uint16_t id, length;
    uint32_t key : 24, : 6, first : 1, last : 1;
};

enum { EFA_SEND_QUEUE = 1, EFA_RECV_QUEUE = 2, EFA_UNKNOWN_AH = 0xffff };

struct efa_completion {
    uint16_t id;
    uint8_t status;
    uint8_t phase : 1, queue : 2, has_immediate : 1, operation : 3;
    uint16_t qp_number;
    // The rest is for receives.
    uint16_t length, ah, source_qp;
    uint32_t immediate;
    union {
        uint16_t length_high;   // Of a WRITE.
        uint8_t source_gid[16]; // Of a SEND from a peer that has no address handle here.
    };
};

// The doorbell of a completion queue, above the 16 bits that count the entries that the program has read.
enum { EFA_SEQUENCE_SHIFT = 29, EFA_ARM_SHIFT = 31 };

_Static_assert(sizeof(struct efa_send_entry) == 128 && sizeof(struct efa_recv_entry) == 16 &&
                   sizeof(struct efa_completion) == 32 && sizeof(struct efa_cq_response) == 40,
               "these are the provider's sizes");
