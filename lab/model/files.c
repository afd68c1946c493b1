// The programs' descriptors: the calls that arrive on them, and the events that wait on them. See protocol.h.
#include <linux/futex.h>
#include <stddef.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "model.h"

// A socket holds only so many messages. While more events wait, the number of tokens stays at this.
enum { MAX_TOKENS = 64 };

static struct table files;
// The files whose events the present call has removed. There are at most a CQ's channel and its context's.
static struct file *emptied[COUNT(((struct reply *)0)->surplus)];

void file_accept(int listener, int epoll) {
    int socket = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (socket < 0) die("cannot take one more of the programs' descriptors: %m");
    struct file *file = NEW(struct file, .socket = socket, .node = NODE_EVENTS, .holders = 1);
    file->events_end = &file->first_event;
    file->number = table_add(&files, file);
    if (epoll_ctl(epoll, EPOLL_CTL_ADD, socket, &(struct epoll_event){EPOLLIN, {.ptr = file}}) < 0) {
        die("cannot watch a descriptor: %m");
    }
}

struct file *file_hold(struct file *file) {
    file->holders++;
    return file;
}

void file_release(struct file *file) {
    if (--file->holders) return;
    while (file->first_event) {
        struct event *event = file->first_event;
        file->first_event = event->next;
        free(event);
    }
    for (size_t at = 0; at < COUNT(emptied); at++) {
        if (emptied[at] == file) emptied[at] = NULL;
    }
    free(file);
}

void file_close(struct file *file) {
    close(file->socket);
    file->socket = -1;
    if (file->node == NODE_RDMA_CM) ucma_close(file);
    if (file->node >= 0) uverbs_close(file);
    if (file->process) process_release(file->process);
    table_remove(&files, file->number);
    file_release(file);
}

static struct file *with_inode(uint64_t inode) {
    FOR_EACH(struct file, file, &files) {
        if (file->inode == inode) return file;
    }
    return NULL;
}

const char *descriptor_path(const struct caller *caller, int fd) {
    static char path[48];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", caller->pid, fd);
    return path;
}

struct file *file_of(const struct caller *caller, int fd) {
    struct stat status;
    return stat(descriptor_path(caller, fd), &status) == 0 && S_ISSOCK(status.st_mode) ? with_inode(status.st_ino)
                                                                                       : NULL;
}

// A disassociated file stays readable, so that its reader learns of the removal.
static uint32_t tokens_wanted(const struct file *file) { return MIN(file->events + file->disassociated, MAX_TOKENS); }

static void send_token(struct file *file) {
    if (file->socket >= 0 && file->tokens < MAX_TOKENS) file->tokens += send(file->socket, "", 1, MSG_NOSIGNAL) == 1;
}

static void append(struct file *file, struct event *event) {
    event->next = NULL;
    *file->events_end = event;
    file->events_end = &event->next;
    file->events++;
    send_token(file);
}

static void note_emptied(struct file *file) {
    size_t at = 0;
    while (at < COUNT(emptied) && emptied[at] && emptied[at] != file) at++;
    if (at < COUNT(emptied)) emptied[at] = file;
}

static struct event *unlink_event(struct file *file, struct event **link) {
    struct event *event = *link;
    *link = event->next;
    if (!event->next) file->events_end = link;
    file->events--;
    note_emptied(file);
    return event;
}

void file_push(struct file *file, const void *owner, uint32_t *reported, const void *bytes, size_t size) {
    struct event *event = reallocate(NULL, sizeof *event + size);
    *event = (struct event){.owner = owner, .reported = reported, .size = size};
    memcpy(event->bytes, bytes, size);
    append(file, event);
}

struct event *file_pop(struct file *file) {
    if (!file->first_event) return NULL;
    struct event *event = unlink_event(file, &file->first_event);
    if (event->reported) ++*event->reported;
    return event;
}

void file_purge(struct file *file, const void *owner, struct file *into) {
    for (struct event **link = &file->first_event; *link && into != file;) {
        if ((*link)->owner != owner) link = &(*link)->next;
        else if (into) append(into, unlink_event(file, link));
        else free(unlink_event(file, link));
    }
}

void files_disassociate(const struct context *context) {
    FOR_EACH(struct file, file, &files) {
        if (file->node != NODE_EVENTS || file->context != context) continue;
        file->context = NULL;
        file->disassociated = true;
        send_token(file);
    }
}

static int64_t open_file(const struct caller *caller, const struct call *call) {
    struct file *file = caller->file;
    if (call->node >= DEVICES || (call->node >= 0 && devices[call->node].removed)) return -ENOENT;
    file->node = call->node;
    file->fd = call->fd;
    file->inode = call->inode;
    file->process = process_hold(caller->pid);
    file->process->shadow_offset = call->shadow_offset;
    return 0;
}

static int64_t read_event(const struct caller *caller, const struct call *call) {
    struct file *file = caller->file;
    if (file->node != NODE_EVENTS) return -EINVAL;
    if (!file->first_event) return file->disassociated ? -EIO : RESULT_AWAIT_TOKEN;
    if (file->first_event->size > call->size) return -EINVAL;
    struct event *event = file_pop(file);
    int64_t result = copy_out(caller->pid, call->address, event->bytes, event->size) ? (int64_t)event->size : -EFAULT;
    free(event);
    return result;
}

static int64_t carry_out(const struct caller *caller, const struct call *call) {
    int node = caller->file->node;
    switch (call->kind) {
    case CALL_OPEN: return open_file(caller, call);
    case CALL_READ: return read_event(caller, call);
    case CALL_IOCTL: return node >= 0 ? uverbs_ioctl(caller, call->address) : -ENOTTY;
    case CALL_WRITE:
        if (node == NODE_RDMA_CM) return ucma_write(caller, call->address, call->size);
        return node >= 0 ? uverbs_write(caller, call->address, call->size) : -EINVAL;
    }
    return -EINVAL;
}

static bool receive_call(struct file *file, struct call *call, pid_t *pid) {
    _Alignas(struct cmsghdr) char room[CMSG_SPACE(sizeof(struct ucred))];
    struct iovec bytes = {call, sizeof *call};
    struct msghdr message = {.msg_iov = &bytes, .msg_iovlen = 1, .msg_control = room, .msg_controllen = sizeof room};
    if (recvmsg(file->socket, &message, 0) != sizeof *call || !CMSG_FIRSTHDR(&message)) return false;
    struct ucred sender;
    memcpy(&sender, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof sender);
    *pid = sender.pid;
    return true;
}

void file_serve(struct file *file) {
    struct call call;
    struct caller caller = {.file = file};
    if (!receive_call(file, &call, &caller.pid)) return;
    if (call.spare) caller.spare = with_inode(call.spare);
    memset(emptied, 0, sizeof emptied);
    note_emptied(file);

    struct reply reply = {.result = carry_out(&caller, &call), .done = 1};
    for (size_t at = 0; at < COUNT(emptied); at++) {
        struct file *other = emptied[at];
        if (!other || other->tokens <= tokens_wanted(other)) continue;
        reply.surplus[at] = (struct surplus){other->inode, other->fd, other->tokens - tokens_wanted(other)};
        other->tokens = tokens_wanted(other);
    }
    copy_out_in_order(caller.pid, call.reply, &reply, sizeof reply, sizeof reply.done);
    uint32_t *waiter = &shared_pages->waiters[call.waiter % WAITERS];
    __atomic_add_fetch(waiter, 1, __ATOMIC_RELEASE);
    syscall(SYS_futex, waiter, FUTEX_WAKE, INT32_MAX);
}
