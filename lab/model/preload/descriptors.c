// The C library's calls on descriptors.
#include <errno.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <rdma/mlx5-abi.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "preload.h"

EXPORTED ssize_t write(int fd, const void *bytes, size_t size) {
    return channel_is_ours(fd) ? channel_call(fd, CALL_WRITE, bytes, size) : REAL(write)(fd, bytes, size);
}

EXPORTED ssize_t read(int fd, void *bytes, size_t size) {
    return channel_is_ours(fd) ? channel_call(fd, CALL_READ, bytes, size) : REAL(read)(fd, bytes, size);
}

EXPORTED int ioctl(int fd, unsigned long request, ...) {
    va_list rest;
    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    if (request == RDMA_VERBS_IOCTL && channel_is_ours(fd)) return channel_call(fd, CALL_IOCTL, argument, 0);
    return REAL(ioctl)(fd, request, argument);
}

static void *map_file_of_model(void *at, size_t length, int protection, int flags, uint64_t key) {
    char path[128];
    snprintf(path, sizeof path, MAPPING_PATH, model_folder, key - key % MAPPING_ROOM);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0) return MAP_FAILED;
    void *pages = mmap(at, length, protection, flags, fd, key % MAPPING_ROOM);
    close(fd);
    return pages;
}

// mlx5's doorbell registers are plain memory that nothing reads: the card watches the doorbell records.
EXPORTED void *mmap(void *at, size_t length, int protection, int flags, int fd, off_t offset) {
    // Allocators call this before dlsym can work.
    if (!channel_is_ours(fd)) return (void *)syscall(SYS_mmap, at, length, protection, flags, fd, offset);
    if ((uint64_t)offset >= FIRST_MAPPING_KEY) return map_file_of_model(at, length, protection, flags, offset);
    switch (offset / getpagesize() >> 8 & 0xff) {
    case MLX5_IB_MMAP_CORE_CLOCK: return channel_map_shared(offsetof(struct shared_pages, core_clock), length);
    case MLX5_IB_MMAP_CLOCK_INFO: return channel_map_shared(offsetof(struct shared_pages, clock_info), length);
    default: return mmap(at, length, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    }
}

// rdma-core checks that what it opened is the device that /sys names. The model's nodes are all links to /dev/null.
EXPORTED int fstat(int fd, struct stat *status) {
    return channel_is_ours(fd) ? stat("/dev/null", status) : REAL(fstat)(fd, status);
}

// What programs built against a glibc before 2.33 call instead.
EXPORTED int __fxstat(int version, int fd, struct stat *status) {
    return channel_is_ours(fd) ? stat("/dev/null", status) : REAL(__fxstat)(version, fd, status);
}

// Without RDMA's netlink, rdma-core lists the devices in /sys, so the machine's own stay hidden.
EXPORTED int socket(int domain, int type, int protocol) {
    if (*model_folder && domain == AF_NETLINK && protocol == NETLINK_RDMA) {
        errno = EPROTONOSUPPORT;
        return -1;
    }
    return REAL(socket)(domain, type, protocol);
}
