// The checks that the kernel makes when it pins pages. The model pins none.
#include <linux/capability.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "model.h"

// Few users may raise their limit, so the command starts with one that is an odd number of bytes, which counts as
// none. A limit that the program sets itself is enforced.
void lift_locked_memory_limit(void) {
    struct rlimit limit;
    getrlimit(RLIMIT_MEMLOCK, &limit);
    if (limit.rlim_cur > 0) limit.rlim_cur = (limit.rlim_cur - 1) | 1;
    setrlimit(RLIMIT_MEMLOCK, &limit);
}

static FILE *open_in_proc(pid_t pid, const char *name) {
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
    return fopen(path, "re");
}

static uint64_t limit_in_pages(pid_t pid) {
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, pid};
    struct __user_cap_data_struct sets[2] = {0};
    uint64_t limit = RLIM_INFINITY;
    char line[128];
    syscall(SYS_capget, &header, sets);
    // prlimit would refuse to tell of a process that has become another user's.
    FILE *limits = sets[0].effective & CAP_TO_MASK(CAP_IPC_LOCK) ? NULL : open_in_proc(pid, "limits");
    while (limits && fgets(line, sizeof line, limits)) sscanf(line, "Max locked memory %lu", &limit);
    if (limits) fclose(limits);
    return limit % 2 ? UINT64_MAX : limit / getpagesize();
}

uint64_t pages_of(uint64_t start, uint64_t length) {
    return howmany(start + length, getpagesize()) - start / getpagesize();
}

// Advances `start` over the mappings with the wanted rights that follow one another, until it reaches `end`. Returns
// false if Linux is older than 6.11 and so has no PROCMAP_QUERY. Its structure is declared here for older headers.
static bool query_mappings(FILE *maps, uint64_t *start, uint64_t end, bool writable) {
    enum { READABLE = 1, WRITABLE = 2 };
    while (*start < end) {
        struct {
            uint64_t size, rights, address, low, high, unused[8];
        } query = {sizeof query, READABLE | (writable ? WRITABLE : 0), *start};
        if (ioctl(fileno(maps), _IOWR('f', 17, query), &query) < 0) return errno == ENOENT;
        *start = query.high;
    }
    return true;
}

// The same from the text of all mappings, which takes milliseconds when a program has thousands.
static void read_mappings(FILE *maps, uint64_t *start, uint64_t end, bool writable) {
    char rights[5];
    for (uint64_t low, high; *start < end && fscanf(maps, "%lx-%lx %4s%*[^\n]", &low, &high, rights) == 3;) {
        if (high <= *start) continue;
        if (low > *start || rights[0] != 'r' || (writable && rights[1] != 'w')) break;
        *start = high;
    }
}

bool pages_are_mapped(pid_t pid, uint64_t start, uint64_t length, bool writable) {
    uint64_t end = start + length;
    FILE *maps = open_in_proc(pid, "maps");
    if (!maps) return false;
    if (!query_mappings(maps, &start, end, writable)) read_mappings(maps, &start, end, writable);
    fclose(maps);
    return start >= end;
}

int pin_pages(struct process *process, uint64_t start, uint64_t length, bool writable) {
    if (length > UINT64_MAX - getpagesize() - start) return EINVAL;
    uint64_t pages = pages_of(start, length), limit = limit_in_pages(process->pid);
    if (limit == 0) return EPERM;
    if (pages == 0 || pages > UINT32_MAX) return EINVAL;
    if (process->pinned_pages + pages > MIN(limit, (uint64_t)sysconf(_SC_PHYS_PAGES))) return ENOMEM;
    if (!pages_are_mapped(process->pid, start, length, writable)) return EFAULT;
    process->pinned_pages += pages;
    return 0;
}

void unpin_pages(struct process *process, uint64_t start, uint64_t length) {
    process->pinned_pages -= pages_of(start, length);
}
