// The C library's calls on paths. RDMA's parts of /dev and /sys are found in the model's folder.
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "preload.h"

static bool is_redirected(const char *path) {
    static const char *const prefixes[] = {"/dev/infiniband", "/sys/class/infiniband", "/sys/class/misc/rdma_cm",
                                           "/sys/class/net"};
    // Rust probes statx with a null path, which the headers rule out, so the compiler must not see where it came from.
    const char *volatile given = path;
    if (!*model_folder || !given) return false;
    for (size_t at = 0; at < sizeof prefixes / sizeof *prefixes; at++) {
        if (strncmp(path, prefixes[at], strlen(prefixes[at])) == 0) return true;
    }
    return false;
}

enum { ROOM = 512 };

static const char *redirect(const char *path, char room[ROOM]) {
    return is_redirected(path) && snprintf(room, ROOM, "%s%s", model_folder, path) < ROOM ? room : path;
}

#define REDIRECTED(path) redirect(path, (char[ROOM]){0})

static int open_at(int folder, const char *path, int flags, va_list rest) {
    int node = NODE_RDMA_CM;
    if (is_redirected(path) &&
        (strcmp(path, "/dev/infiniband/rdma_cm") == 0 || sscanf(path, "/dev/infiniband/uverbs%d", &node) == 1)) {
        return channel_open(node);
    }
    mode_t mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
    return REAL(openat)(folder, REDIRECTED(path), flags, mode);
}

#define OPEN(name, folder, ...)                      \
    EXPORTED int name(__VA_ARGS__, int flags, ...) { \
        va_list rest;                                \
        va_start(rest, flags);                       \
        int fd = open_at(folder, path, flags, rest); \
        va_end(rest);                                \
        return fd;                                   \
    }

OPEN(open, AT_FDCWD, const char *path)
OPEN(open64, AT_FDCWD, const char *path)
OPEN(openat, folder, int folder, const char *path)
OPEN(openat64, folder, int folder, const char *path)

EXPORTED FILE *fopen(const char *path, const char *mode) { return REAL(fopen)(REDIRECTED(path), mode); }

// Many programs take the first device. A kernel lists them in order, and a file system in any, so this thread's listing
// of that one folder is sorted.
static __thread struct {
    DIR *folder;
    struct dirent last;
} listing;

EXPORTED DIR *opendir(const char *path) {
    DIR *folder = REAL(opendir)(REDIRECTED(path));
    bool has_devices = *model_folder && strcmp(path, "/sys/class/infiniband_verbs") == 0;
    if (has_devices || folder == listing.folder) listing = (typeof(listing)){.folder = has_devices ? folder : NULL};
    return folder;
}

EXPORTED struct dirent *readdir(DIR *folder) {
    if (folder != listing.folder) return REAL(readdir)(folder);
    struct dirent next = {0};
    rewinddir(folder);
    for (struct dirent *entry; (entry = REAL(readdir)(folder));) {
        bool is_nearer = !*next.d_name || strcmp(entry->d_name, next.d_name) < 0;
        if (is_nearer && strcmp(entry->d_name, listing.last.d_name) > 0) memcpy(&next, entry, entry->d_reclen);
    }
    listing.last = next;
    if (!*next.d_name) listing.folder = NULL;
    return *next.d_name ? &listing.last : NULL;
}

EXPORTED int access(const char *path, int mode) { return REAL(access)(REDIRECTED(path), mode); }

EXPORTED ssize_t readlink(const char *path, char *target, size_t size) {
    return REAL(readlink)(REDIRECTED(path), target, size);
}

EXPORTED int stat(const char *path, struct stat *status) { return REAL(stat)(REDIRECTED(path), status); }

EXPORTED int stat64(const char *path, struct stat64 *status) { return REAL(stat64)(REDIRECTED(path), status); }

// What programs built against a glibc before 2.33 call instead.
EXPORTED int __xstat(int version, const char *path, struct stat *status) {
    return REAL(__xstat)(version, REDIRECTED(path), status);
}

EXPORTED int statx(int folder, const char *path, int flags, unsigned mask, struct statx *status) {
    return REAL(statx)(folder, REDIRECTED(path), flags, mask, status);
}
