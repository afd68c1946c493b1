// Sockets to the model, and calls through them.
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <poll.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include "preload.h"

enum { MAX_DESCRIPTORS = 1 << 20 };

char model_folder[96];
struct shared_pages *shared;
// The inode that each descriptor had when it was opened. Comparing it notices every way of closing one.
static uint64_t inodes[MAX_DESCRIPTORS];

void *channel_map_shared(size_t offset, size_t length) {
    char path[sizeof model_folder + 16];
    snprintf(path, sizeof path, "%s/shared", model_folder);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return MAP_FAILED;
    void *pages = mmap(NULL, length, PROT_READ, MAP_SHARED, fd, offset);
    close(fd);
    return pages;
}

// The pages are mapped at once, since a program may have no descriptor to spare later.
__attribute__((constructor)) static void find_model(void) {
    const char *folder = getenv(FOLDER_VARIABLE);
    if (!folder) return;
    snprintf(model_folder, sizeof model_folder, "%s", folder);
    void *pages = channel_map_shared(0, sizeof *shared);
    if (pages == MAP_FAILED) return;
    shared = pages;
    interfaces_prepare();
}

static uint64_t socket_inode(int fd) {
    struct stat status;
    return fstatat(fd, "", &status, AT_EMPTY_PATH) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

bool channel_is_ours(int fd) {
    if (fd < 0 || fd >= MAX_DESCRIPTORS) return false;
    uint64_t inode = __atomic_load_n(&inodes[fd], __ATOMIC_RELAXED);
    return inode && inode == socket_inode(fd);
}

static bool model_has_ended(int fd) {
    struct pollfd state = {.fd = fd};
    return poll(&state, 1, 0) == 1;
}

static void take_tokens(const struct surplus *surplus) {
    if (surplus->count == 0 || socket_inode(surplus->fd) != surplus->inode) return;
    for (int taken = 0; taken < surplus->count; taken++) recv(surplus->fd, &(char){0}, 1, MSG_DONTWAIT);
}

// Like a system call that does not sleep, this is not ended by a signal.
static int64_t exchange(int fd, struct call call) {
    struct reply reply = {0};
    call.waiter = syscall(SYS_gettid) % WAITERS;
    call.reply = (uintptr_t)&reply;
    while (send(fd, &call, sizeof call, MSG_NOSIGNAL) < 0) {
        if (errno == EAGAIN) poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, -1);
        else if (errno != EINTR) return -EIO;
    }
    for (uint32_t *waiter = &shared->waiters[call.waiter];;) {
        uint32_t seen = __atomic_load_n(waiter, __ATOMIC_ACQUIRE);
        if (__atomic_load_n(&reply.done, __ATOMIC_ACQUIRE)) break;
        struct timespec patience = {.tv_nsec = 200000000};
        if (syscall(SYS_futex, waiter, FUTEX_WAIT, seen, &patience) < 0 && errno != EAGAIN && model_has_ended(fd)) {
            return -EIO;
        }
    }
    for (size_t at = 0; at < sizeof reply.surplus / sizeof *reply.surplus; at++) take_tokens(&reply.surplus[at]);
    return reply.result;
}

static uint64_t shadow_offset(void) {
    void (*get_mapping)(size_t * scale, size_t * offset) = dlsym(RTLD_DEFAULT, "__asan_get_shadow_mapping");
    size_t scale = 0, offset = 0;
    if (get_mapping) get_mapping(&scale, &offset);
    return scale == 3 ? offset : 0;
}

static int fail_closing(int fd, int error) {
    close(fd);
    errno = error;
    return -1;
}

int channel_open(int node) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/calls", model_folder);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (fd < 0) return -1;
    if (fd >= MAX_DESCRIPTORS) return fail_closing(fd, EMFILE);
    while (connect(fd, (struct sockaddr *)&address, sizeof address) < 0) {
        if (errno != EINTR) return fail_closing(fd, ENODEV);
    }
    if (!shared) return fail_closing(fd, ENODEV);
    struct call call = {CALL_OPEN, .node = node, .fd = fd, .inode = socket_inode(fd), .shadow_offset = shadow_offset()};
    int64_t result = exchange(fd, call);
    if (result < 0) return fail_closing(fd, -result);
    __atomic_store_n(&inodes[fd], call.inode, __ATOMIC_RELAXED);
    return fd;
}

ssize_t channel_call(int fd, enum call_kind kind, const void *address, size_t size) {
    struct call call = {kind, .address = (uintptr_t)address, .size = size};
    for (int spare = -1, errno_before = errno;;) {
        int64_t result = exchange(fd, call);
        if (result == RESULT_AWAIT_TOKEN) {
            // This sleeps, fails with EAGAIN and is interrupted or restarted just as a read of the real file is.
            if (recv(fd, &(char){0}, 1, MSG_PEEK) < 0) return -1;
        } else if (result == RESULT_OPEN_SPARE) {
            if ((spare = channel_open(NODE_EVENTS)) < 0) return -1;
            call.spare = socket_inode(spare);
        } else if (result < 0) {
            if (spare >= 0) close(spare);
            errno = -result;
            return -1;
        } else {
            errno = errno_before;
            return result;
        }
    }
}
