// What the preloaded library and the model's process say to each other.
//
// Each device node and event channel of a program is a socket to the model. A call goes out as a `struct call`, and the
// model reads its arguments from the program's memory and writes the results there, as a kernel does. In the other
// direction a socket carries only tokens: one byte for each event that waits, so that poll and epoll work on it.
#pragma once
#include <netinet/in.h>
#include <stdint.h>

// Names the folder that holds the sockets, the shared page, and the model's /sys and /dev.
#define FOLDER_VARIABLE "RDMA_VERBS_MODEL"

// With the value "efa", the model's cards are EFA devices.
#define CARDS_VARIABLE "RDMA_VERBS_MODEL_CARDS"

// An offset for mmap from this one on is a multiple of MAPPING_ROOM, which names a file, plus an offset in that file.
#define FIRST_MAPPING_KEY (UINT64_C(1) << 60)
#define MAPPING_ROOM (UINT64_C(1) << 24)
#define MAPPING_PATH "%s/mapping-%lx"

enum call_kind { CALL_OPEN, CALL_WRITE, CALL_READ, CALL_IOCTL };

// For CALL_OPEN. Any other node is the number of a uverbs device.
enum { NODE_RDMA_CM = -1, NODE_EVENTS = -2 };

struct call {
    enum call_kind kind;
    uint32_t waiter;        // Which of `shared_pages.waiters` the caller sleeps on.
    uint64_t reply;         // The address of its `struct reply`.
    uint64_t address, size; // The arguments of write, read or ioctl.
    uint64_t spare;         // The inode of a descriptor that the call may return, or 0.
    int32_t node, fd;       // For CALL_OPEN: what this socket stands for, and its number in the program.
    uint64_t inode;         // For CALL_OPEN.
    uint64_t shadow_offset; // For CALL_OPEN: where AddressSanitizer keeps its map of the program's memory, or 0.
};

// Results besides a count and a negative error number. With each, the caller does what it says and calls again.
enum { RESULT_OPEN_SPARE = -10000, RESULT_AWAIT_TOKEN = -10001 };

struct reply {
    int64_t result;
    // Tokens whose events are gone, which the caller must take out of its sockets.
    struct surplus {
        uint64_t inode;
        int32_t fd, count;
    } surplus[3];
    uint64_t done; // Written last.
};

// The file "shared". Its first two parts are also mapped on their own, so each starts a page of any size.
enum { LARGEST_PAGE = 65536, WAITERS = 1024, DEVICES = 4 };
struct shared_pages {
    _Alignas(LARGEST_PAGE) uint64_t core_clock; // Big-endian, as the card's register is.
    _Alignas(LARGEST_PAGE) char clock_info[64]; // A struct mlx5_ib_clock_info.
    _Alignas(LARGEST_PAGE) uint32_t waiters[WAITERS];
    struct interface {
        char name[16];
        struct in_addr ipv4;
        struct in6_addr ipv6;
    } interfaces[DEVICES];
};
