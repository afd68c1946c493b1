// The memory of the programs, as the kernel and the card reach it.
#include <signal.h>
#include <stdarg.h>

#include "model.h"

struct table processes;
unsigned violations;

struct process *process_hold(pid_t pid) {
    FOR_EACH(struct process, known, &processes) {
        if (known->pid != pid || known->ended) continue;
        known->files++;
        return known;
    }
    struct process *process = NEW(struct process, .pid = pid, .files = 1);
    process->number = table_add(&processes, process);
    return process;
}

void process_release(struct process *process) {
    if (--process->files) return;
    table_remove(&processes, process->number);
    free(process->doorbell_pages.entries);
    free(process);
}

void violation(struct process *process, const char *format, ...) {
    if (process->ended) return;
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "model: process %d: ", process->pid);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    violations++;
    process->ended = true;
    kill(process->pid, SIGABRT);
}

static bool is_whole(ssize_t moved, size_t size) {
    if (moved < 0 && (errno == EPERM || errno == ENOSYS)) {
        die("cannot reach the memory of its own child (%m). It needs process_vm_readv, and kernel.yama.ptrace_scope of "
            "0 or 1");
    }
    if (moved >= 0) errno = EFAULT;
    return (size_t)moved == size;
}

bool copy_in(pid_t pid, void *to, uint64_t from, size_t size) {
    struct iovec here = {to, size}, there = {(void *)from, size};
    return is_whole(process_vm_readv(pid, &here, 1, &there, 1, 0), size);
}

bool copy_out_in_order(pid_t pid, uint64_t to, const void *from, size_t size, size_t tail) {
    struct iovec here = {(void *)from, size}, there[] = {{(void *)to, size - tail}, {(void *)(to + size - tail), tail}};
    return is_whole(process_vm_writev(pid, &here, 1, there, COUNT(there), 0), size);
}

bool copy_out(pid_t pid, uint64_t to, const void *from, size_t size) {
    return size == 0 || copy_out_in_order(pid, to, from, size, 0);
}

// AddressSanitizer keeps a byte for each eight of the program's: 0 if all may be used, else how many of the first may.
static bool is_poisoned(const struct process *process, uint64_t start, size_t size) {
    int8_t shadow[4096];
    if (!process->shadow_offset || size == 0) return false;
    for (uint64_t word = start / 8, last = (start + size - 1) / 8; word <= last; word += sizeof shadow) {
        size_t count = MIN(sizeof shadow, last - word + 1);
        if (!copy_in(process->pid, shadow, process->shadow_offset + word, count)) return false;
        for (size_t at = 0; at < count; at++) {
            int used = word + at == last ? (start + size - 1) % 8 + 1 : 8;
            if (shadow[at] != 0 && shadow[at] < used) return true;
        }
    }
    return false;
}

// A card would use the pinned pages, which the program can no longer see. A process that is ending has no memory at
// all.
static void check_access(struct process *process, bool reached, const char *verb, uint64_t address, size_t size) {
    if (!reached && errno == ESRCH) {
        process->ended = true;
    } else if (!reached || is_poisoned(process, address, size)) {
        violation(process, "the card was made to %s %zu bytes at %#lx, which are %s", verb, size, address,
                  reached ? "freed or out of bounds" : "no longer mapped");
    }
}

void dma_read(struct process *process, void *to, uint64_t from, size_t size) {
    bool reached = copy_in(process->pid, to, from, size);
    check_access(process, reached, "read", from, size);
}

void dma_write(struct process *process, uint64_t to, const void *from, size_t size, size_t tail) {
    bool reached = copy_out_in_order(process->pid, to, from, size, MIN(tail, size));
    check_access(process, reached, "write", to, size);
}
