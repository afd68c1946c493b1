// What all parts of the model's process share. It has one thread, so nothing is locked. See docs/model.md.
#pragma once
#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <netinet/in.h>
#include <rdma/ib_user_verbs.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/uio.h>

#include "protocol.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define PRINTF(format_at) __attribute__((format(printf, format_at, format_at + 1)))

// Times are nanoseconds.
#define MICROSECOND UINT64_C(1000)
#define MILLISECOND (1000 * MICROSECOND)
#define SECOND (1000 * MILLISECOND)

// util.c

// A copy of `value` on the heap.
#define NEW(type, ...) ((type *)memcpy(reallocate(NULL, sizeof(type)), &(type){__VA_ARGS__}, sizeof(type)))
void *reallocate(void *memory, size_t size);
_Noreturn void die(const char *format, ...) PRINTF(1);
uint64_t now(void);
// The least power of two that is not below `value`.
static inline uint32_t power_of_two_from(uint32_t value) {
    return value > 1 ? 2u << (31 - __builtin_clz(value - 1)) : 1;
}

// Numbers things. The lowest free number is given out, so that a stale one soon names something else.
struct table {
    void **entries;
    uint32_t first; // The lowest number.
    uint32_t count, length, room, lowest_free;
};
uint32_t table_add(struct table *table, void *entry);
void *table_get(const struct table *table, uint32_t number);
void table_remove(struct table *table, uint32_t number);
// The body may remove any entry.
#define FOR_EACH(type, name, table)                                        \
    for (uint32_t name##_at = 0; name##_at < (table)->length; name##_at++) \
        for (type *name = (table)->entries[name##_at]; name; name = NULL)

// main.c

extern char model_folder[];
extern struct shared_pages *shared_pages;

// process.c: the programs' memory

struct process {
    pid_t pid;
    uint32_t number, files;
    uint64_t shadow_offset, pinned_pages;
    struct table doorbell_pages;
    bool ended; // Its files may still be open, but the cards leave it alone.
};
extern struct table processes;
// How often a program has done what no card would accept.
extern unsigned violations;

struct process *process_hold(pid_t pid);
void process_release(struct process *process);
// As the kernel's copy_from_user and copy_to_user.
bool copy_in(pid_t pid, void *to, uint64_t from, size_t size);
bool copy_out(pid_t pid, uint64_t to, const void *from, size_t size);
// The program may see the bytes of a copy appear in any order, except that the last `tail` come after the others.
bool copy_out_in_order(pid_t pid, uint64_t to, const void *from, size_t size, size_t tail);
// Access by the card. Memory that is gone is a violation.
void dma_read(struct process *process, void *to, uint64_t from, size_t size);
void dma_write(struct process *process, uint64_t to, const void *from, size_t size, size_t tail);
// Reports the fault, ends the program and fails the run.
void violation(struct process *process, const char *format, ...) PRINTF(2);

// pinning.c

uint64_t pages_of(uint64_t start, uint64_t length);
bool pages_are_mapped(pid_t pid, uint64_t start, uint64_t length, bool writable);
int pin_pages(struct process *process, uint64_t start, uint64_t length, bool writable);
void unpin_pages(struct process *process, uint64_t start, uint64_t length);
void lift_locked_memory_limit(void);

// files.c: the programs' descriptors, and the events that wait on them

struct event {
    struct event *next;
    const void *owner;
    uint32_t *reported; // Counts the owner's events that the program has read.
    size_t size;
    char bytes[];
};

struct file {
    int socket, node;
    int fd;         // Its number in the program.
    uint64_t inode; // Of the program's end.
    uint32_t number, holders;
    struct process *process;
    struct context *context; // That it is, or whose events it carries.
    struct event *first_event, **events_end;
    uint32_t events, tokens;
    bool disassociated;
};

// A system call that is being carried out.
struct caller {
    pid_t pid;
    struct file *file, *spare;
};

void file_accept(int listener, int epoll);
void file_serve(struct file *file);
void file_close(struct file *file);
// Where /proc shows a descriptor of the caller's. It is valid until the next call.
const char *descriptor_path(const struct caller *caller, int fd);
// The file behind a descriptor of the caller's, or null.
struct file *file_of(const struct caller *caller, int fd);
struct file *file_hold(struct file *file);
void file_release(struct file *file);
void file_push(struct file *file, const void *owner, uint32_t *reported, const void *bytes, size_t size);
// The caller frees the event.
struct event *file_pop(struct file *file);
// Drops the owner's unread events, or moves them to `into`.
void file_purge(struct file *file, const void *owner, struct file *into);
// Ends the context's event channels: once empty, they fail with EIO.
void files_disassociate(const struct context *context);

// devices.c: the cards and the fabrics between them

struct gid_entry {
    struct in6_addr gid;
    enum ibv_gid_type type;
};

struct device {
    char name[16];
    int number;
    bool ethernet, is_efa;
    uint64_t guid;
    uint16_t lid;
    struct in6_addr ipv4, ipv6; // The first is mapped into IPv6.
    struct gid_entry gids[6];
    uint32_t gid_count;
    enum ibv_mtu mtu;
    struct table contexts, keys, cqs, qps, srqs, attachments;

    // What a test has ordered.
    bool removed, failed, port_down, all_cut, all_held, unchecked_scatter;
    struct table refusals;

    struct {
        struct table addresses;
        // What a test has ordered.
        enum { FLUSH_ON_DESTROY, FLUSH_ON_ERROR, FLUSH_NEVER } flushes;
        bool first_generation;
        uint32_t lacks;         // Capabilities.
        unsigned long timeouts; // So many of the next requests get no answer.
        uint8_t status;         // What those end with instead, if it is not 0.
    } efa;
};
enum { GID_TABLE_LENGTH = 8 };
extern struct device devices[DEVICES];

void devices_create(void);
static inline uint32_t mtu_bytes(enum ibv_mtu mtu) { return 128u << mtu; }
bool is_ipv4(const void *gid);
bool is_multicast(const void *gid);
bool device_is_active(const struct device *device);
// Whether a packet from one reaches the other.
bool link_is_up(const struct device *from, const struct device *to);
struct device *device_with_ip(const struct in6_addr *ip);
struct device *device_with_lid(const struct device *from, uint16_t lid);
struct device *device_with_gid(const struct device *from, const void *gid);

// sysfs.c

void sysfs_create(void);
void sysfs_publish(const struct device *device);
void sysfs_withdraw(const struct device *device);
void remove_tree(const char *path);

// orders.c

void orders_serve(int listener);
// The error number that a test has ordered for this command, or 0.
int ordered_refusal(struct device *device, const char *command);

// The entries of the kernel. Each returns a count, a negative error number, or one of the protocol's RESULT_ values.

static inline int64_t as_result(int error) { return error > 0 ? -error : error; }
int64_t uverbs_write(const struct caller *caller, uint64_t address, size_t size);
int64_t uverbs_ioctl(const struct caller *caller, uint64_t address);
void uverbs_close(struct file *file);
int64_t ucma_write(const struct caller *caller, uint64_t address, size_t size);
void ucma_close(struct file *file);

// The work that goes on between calls. Each returns whether it did any.

bool card_run(void);
bool cm_run(void);
