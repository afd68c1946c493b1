// Identifiers, their events and options, and which function carries out which command.
#include <stddef.h>

#include "cm.h"

struct table ids;

struct id *id_create(struct file *file, uint16_t port_space, enum ibv_qp_type qp_type) {
    static uint64_t serial;
    struct id *id = NEW(struct id, .serial = ++serial, .file = file, .port_space = port_space, .qp_type = qp_type,
                        .ack_timeout = ACK_TIMEOUT, .psn = random() & 0xffffff);
    id->handle = table_add(&ids, id);
    return id;
}

// Until it accepts, the program has given a requested identifier no handle of its own, and is told nothing of it.
void id_report(struct id *id, enum cm_event type, int status, struct rdma_ucm_event_resp event) {
    if (!id->user_handle) return;
    event.uid = id->user_handle;
    if (type != EVENT_CONNECT_REQUEST) event.id = id->handle;
    event.event = type;
    event.status = status;
    file_push(id->file, id, &id->events_reported, &event, sizeof event);
}

// Calls `visit` on each identifier whose request the listener has yet to read.
static void for_unread_requests(const struct id *listener, void (*visit)(struct id *id, struct file *file),
                                struct file *file) {
    for (struct event *event = listener->file->first_event; event; event = event->next) {
        const struct rdma_ucm_event_resp *unread = (void *)event->bytes;
        struct id *requested = table_get(&ids, unread->id);
        if (event->owner == listener && unread->event == EVENT_CONNECT_REQUEST && requested) visit(requested, file);
    }
}

static void destroy(struct id *id, struct file *file) {
    if (id->state == LISTENING) for_unread_requests(id, destroy, file);
    handshake_abandon(id);
    groups_leave_all(id);
    file_purge(file, id, NULL);
    table_remove(&ids, id->handle);
    free(id);
}

void ucma_close(struct file *file) {
    // Listeners go first, while the identifiers that their events name are still there.
    FOR_EACH(struct id, id, &ids) {
        if (id->file == file && id->state == LISTENING) destroy(id, file);
    }
    FOR_EACH(struct id, id, &ids) {
        if (id->file == file) destroy(id, file);
    }
}

void cm_remove_device(const struct device *device) {
    FOR_EACH(struct id, id, &ids) {
        if (id->device != device || id->state == REMOVED) continue;
        id_report(id, EVENT_DEVICE_REMOVAL, 0, (struct rdma_ucm_event_resp){0});
        handshake_abandon(id);
        id->state = REMOVED;
        id->owns_port = false;
    }
}

static int create_id(struct cm_command *command) {
    const struct rdma_ucm_create_id *in = command->in;
    struct rdma_ucm_create_id_resp *out = command->out;
    bool datagram = in->ps == RDMA_PS_UDP || in->ps == RDMA_PS_IPOIB;
    if (!datagram && in->ps != RDMA_PS_TCP && in->ps != RDMA_PS_IB) return EINVAL;
    enum ibv_qp_type qp_type = in->ps == RDMA_PS_IB ? in->qp_type : datagram ? IBV_QPT_UD : IBV_QPT_RC;
    struct id *id = id_create(command->caller->file, in->ps, qp_type);
    id->user_handle = in->uid;
    out->id = id->handle;
    return 0;
}

static int destroy_id(struct cm_command *command) {
    groups_leave_all(command->id);
    ((struct rdma_ucm_destroy_id_resp *)command->out)->events_reported = command->id->events_reported;
    destroy(command->id, command->id->file);
    return 0;
}

static int get_event(struct cm_command *command) {
    struct event *event = file_pop(command->caller->file);
    if (!event) return RESULT_AWAIT_TOKEN;
    memcpy(command->out, event->bytes, event->size);
    if (((struct rdma_ucm_event_resp *)command->out)->event == EVENT_CONNECT_REQUEST)
        ((struct id *)event->owner)->backlog++;
    free(event);
    return 0;
}

static void move_to(struct id *id, struct file *file) { id->file = file; }

// The command arrives on the new channel, and names the old one.
static int migrate_id(struct cm_command *command) {
    const struct rdma_ucm_migrate_id *in = command->in;
    struct file *to = command->caller->file;
    struct id *id = table_get(&ids, in->id);
    if (!id) return ENOENT;
    if (id->file != file_of(command->caller, in->fd)) return EINVAL;
    for_unread_requests(id, move_to, to);
    uint32_t reported = id->events_reported + groups_migrate(id, to);
    file_purge(id->file, id, to);
    move_to(id, to);
    ((struct rdma_ucm_migrate_resp *)command->out)->events_reported = reported;
    return 0;
}

static int set_option(struct cm_command *command) {
    const struct rdma_ucm_set_option *in = command->in;
    struct id *id = command->id;
    union {
        uint8_t byte;
        int flag;
    } value;
    if (in->level == RDMA_OPTION_IB && in->optname == RDMA_OPTION_IB_PATH) return set_path(command);
    if (in->level != RDMA_OPTION_ID || in->optname > RDMA_OPTION_ID_ACK_TIMEOUT) return ENOSYS;
    bool is_byte = in->optname == RDMA_OPTION_ID_TOS || in->optname == RDMA_OPTION_ID_ACK_TIMEOUT;
    if (in->optlen != (is_byte ? sizeof value.byte : sizeof value.flag)) return EINVAL;
    if (!copy_in(command->caller->pid, &value, in->optval, in->optlen)) return EFAULT;
    switch (in->optname) {
    case RDMA_OPTION_ID_TOS: id->type_of_service = value.byte; break;
    case RDMA_OPTION_ID_ACK_TIMEOUT:
        if (id->qp_type != IBV_QPT_RC && id->qp_type != IBV_QPT_XRC_SEND) return EINVAL;
        id->ack_timeout = value.byte;
        break;
    case RDMA_OPTION_ID_REUSEADDR:
        if (id->state != IDLE && (!value.flag || id->state == LISTENING)) return EINVAL;
        id->reuses_address = value.flag;
        break;
    case RDMA_OPTION_ID_AFONLY:
        if (id->state != IDLE && id->state != BOUND) return EINVAL;
        id->family_only = value.flag;
        id->family_only_set = true;
        break;
    }
    return 0;
}

enum { NONE = -1 };
#define AT(type, field) offsetof(struct rdma_ucm_##type, field)

// The commands for IP alone are the older ones. A thread uses them while another is still initialising librdmacm.
static const struct {
    int (*carry_out)(struct cm_command *command);
    int id_at, response_at; // Where the command has the identifier's handle, and the address for its response.
} commands[] = {
    [RDMA_USER_CM_CMD_CREATE_ID] = {create_id, NONE, AT(create_id, response)},
    [RDMA_USER_CM_CMD_DESTROY_ID] = {destroy_id, AT(destroy_id, id), AT(destroy_id, response)},
    [RDMA_USER_CM_CMD_MIGRATE_ID] = {migrate_id, NONE, AT(migrate_id, response)},
    [RDMA_USER_CM_CMD_GET_EVENT] = {get_event, NONE, AT(get_event, response)},
    [RDMA_USER_CM_CMD_SET_OPTION] = {set_option, AT(set_option, id), NONE},
    [RDMA_USER_CM_CMD_BIND] = {bind_address, AT(bind, id), NONE},
    [RDMA_USER_CM_CMD_BIND_IP] = {bind_ip, AT(bind_ip, id), NONE},
    [RDMA_USER_CM_CMD_RESOLVE_IP] = {resolve_ip, AT(resolve_ip, id), NONE},
    [RDMA_USER_CM_CMD_RESOLVE_ADDR] = {resolve_address, AT(resolve_addr, id), NONE},
    [RDMA_USER_CM_CMD_RESOLVE_ROUTE] = {resolve_route, AT(resolve_route, id), NONE},
    [RDMA_USER_CM_CMD_LISTEN] = {listen_for_requests, AT(listen, id), NONE},
    [RDMA_USER_CM_CMD_QUERY] = {query, AT(query, id), AT(query, response)},
    [RDMA_USER_CM_CMD_QUERY_ROUTE] = {query_route, AT(query, id), AT(query, response)},
    [RDMA_USER_CM_CMD_INIT_QP_ATTR] = {init_qp_attr, AT(init_qp_attr, id), AT(init_qp_attr, response)},
    [RDMA_USER_CM_CMD_CONNECT] = {connect_id, AT(connect, id), NONE},
    [RDMA_USER_CM_CMD_ACCEPT] = {accept_id, AT(accept, id), NONE},
    [RDMA_USER_CM_CMD_REJECT] = {reject_id, AT(reject, id), NONE},
    [RDMA_USER_CM_CMD_DISCONNECT] = {disconnect_id, AT(disconnect, id), NONE},
    [RDMA_USER_CM_CMD_NOTIFY] = {notify_established, AT(notify, id), NONE},
    [RDMA_USER_CM_CMD_JOIN_MCAST] = {join_group, AT(join_mcast, id), AT(join_mcast, response)},
    [RDMA_USER_CM_CMD_JOIN_IP_MCAST] = {join_ip_group, AT(join_ip_mcast, id), AT(join_ip_mcast, response)},
    [RDMA_USER_CM_CMD_LEAVE_MCAST] = {leave_group, NONE, AT(destroy_id, response)},
};

enum { ROOM = 1024 };

int64_t ucma_write(const struct caller *caller, uint64_t address, size_t size) {
    uint64_t message[ROOM / 8] = {0}, out[ROOM / 8] = {0};
    const struct rdma_ucm_cmd_hdr *header = (void *)message;
    const char *in = (void *)(header + 1);
    if (size < sizeof *header || size > ROOM) return -EINVAL;
    if (!copy_in(caller->pid, message, address, size)) return -EFAULT;
    if (header->cmd >= COUNT(commands) || !commands[header->cmd].carry_out || header->out > ROOM) return -ENOSYS;

    typeof(*commands) entry = commands[header->cmd];
    struct cm_command command = {caller, NULL, in, out};
    if (entry.id_at != NONE) {
        uint32_t handle;
        memcpy(&handle, in + entry.id_at, sizeof handle);
        if (!(command.id = table_get(&ids, handle))) return -ENOENT;
        if (command.id->file != caller->file) return -EINVAL;
        if (command.id->state == REMOVED && entry.carry_out != destroy_id) return -EIO;
    }
    int error = entry.carry_out(&command);
    if (error) return as_result(error);
    if (entry.response_at != NONE && !copy_out(caller->pid, message[1 + entry.response_at / 8], out, header->out)) {
        return -EFAULT;
    }
    return size;
}
