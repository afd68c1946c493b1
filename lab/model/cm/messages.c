// The connection manager's messages on their way, and what their arrival does.
//
// A message waits while its link is down or its listener's backlog is full, as if it were being sent again and again.
#include "cm.h"

// The kernel sends a message 16 times, and waits 4.096 microseconds times 2 to the 20th for each answer.
#define PATIENCE (16 * (UINT64_C(4096) << 20))

static struct message *first, **end = &first;

static bool is_timer(enum message_kind kind) { return kind == DISCONNECT_TIMEOUT || kind == TIMEWAIT_EXIT; }

// The receiver always gets all of the room, padded with zeros.
uint8_t private_data_room(const struct id *id, enum message_kind kind) {
    if (id->qp_type == IBV_QPT_UD) return kind == REQUEST ? 180 : 136;
    return kind == REQUEST ? 56 : kind == REPLY ? 196 : 148;
}

struct message *message_send(const struct id *from, enum message_kind kind) {
    uint64_t wait = kind == TIMEWAIT_EXIT ? UINT64_C(4096) << ACK_TIMEOUT : PATIENCE;
    struct message *message = *end = NEW(struct message, .kind = kind, .sender = *from, .due = now() + wait);
    message->parameters.private_data_len = kind == REJECT ? private_data_room(from, kind) : 0;
    end = &message->next;
    return message;
}

static void drop(struct message **link) {
    struct message *message = *link;
    *link = message->next;
    if (!message->next) end = link;
    free(message);
}

void messages_cancel(const struct id *id) {
    for (struct message **link = &first; *link;) {
        if ((*link)->sender.serial == id->serial && (is_timer((*link)->kind) || (*link)->kind == REQUEST)) drop(link);
        else link = &(*link)->next;
    }
}

static struct id *sender_of(const struct message *message) {
    struct id *id = table_get(&ids, message->sender.handle);
    return id && id->serial == message->sender.serial ? id : NULL;
}

static struct id *receiver_of(const struct message *message) {
    FOR_EACH(struct id, id, &ids) {
        if (id->serial == message->sender.peer_serial || id->peer_serial == message->sender.serial) return id;
    }
    return NULL;
}

static void report(struct id *id, enum id_state state, enum cm_event type, int status,
                   struct rdma_ucm_event_resp event) {
    id->state = state;
    id_report(id, type, status, event);
}

static struct rdma_ucm_event_resp event_for(const struct message *message) {
    const struct rdma_ucm_conn_param *sent = &message->parameters;
    struct rdma_ucm_event_resp event = {0};
    if (message->sender.qp_type == IBV_QPT_UD) {
        memcpy(event.param.ud.private_data, sent->private_data, sizeof sent->private_data);
        event.param.ud.private_data_len = sent->private_data_len;
        return event;
    }
    // Each side is told the depths from its own point of view.
    event.param.conn = *sent;
    event.param.conn.responder_resources = sent->initiator_depth;
    event.param.conn.initiator_depth = sent->responder_resources;
    event.param.conn.retry_count = message->kind == REQUEST ? message->sender.retry_count : 0;
    event.ece = message->ece;
    return event;
}

static void learn_of_peer(struct id *id, const struct message *message) {
    id->peer_serial = message->sender.serial;
    id->peer_qp = message->parameters.qp_num & 0xffffff;
    id->peer_psn = message->sender.psn;
    id->responder_resources = message->parameters.initiator_depth;
    id->initiator_depth = message->parameters.responder_resources;
    id->rnr_retry_count = message->parameters.rnr_retry_count;
}

// A datagram service is looked up, and not connected to, so its refusals have other numbers.
static void take_reject(struct id *id, uint32_t reason, struct rdma_ucm_event_resp event) {
    enum { UNSUPPORTED = 1, REJECTED = 2 };
    if (id->state < REQUEST_SENT || id->state > DISCONNECT_SENT) return;
    if (id->qp_type != IBV_QPT_UD) report(id, ENDED, EVENT_REJECTED, reason, event);
    else if (id->state == REQUEST_SENT)
        report(id, ENDED, EVENT_UNREACHABLE, reason == REJECT_NO_LISTENER ? UNSUPPORTED : REJECTED, event);
}

// The kernel rejects the message without asking any program.
static void bounce(const struct message *message, uint32_t reason) {
    struct message refusal = {.kind = REJECT, .sender = message->sender};
    refusal.parameters.private_data_len = private_data_room(&message->sender, REJECT);
    if (sender_of(message)) take_reject(sender_of(message), reason, event_for(&refusal));
}

// A queue pair that is offered while its earlier connection still stands is refused, and that connection is ended.
static bool bounce_if_stale(const struct message *message) {
    struct id *earlier = id_with_peer(message->sender.device, message->parameters.qp_num);
    if (!earlier) return false;
    bounce(message, REJECT_STALE);
    if (earlier->state == ESTABLISHED) start_disconnecting(earlier);
    return true;
}

// The connection manager knows only the port. It is rdma_cm, above it, that finds the address wrong.
static bool port_has_listener(const struct id *sender) {
    FOR_EACH(struct id, id, &ids) {
        bool on_device = !id->device || id->device == sender->peer_device;
        if (id->state == LISTENING && on_device && id->port_space == sender->port_space &&
            id->here.port == sender->there.port)
            return true;
    }
    return false;
}

static bool take_request(const struct message *message) {
    const struct id *sender = &message->sender;
    struct id *listener = listener_for(sender->port_space, &sender->there);
    if (bounce_if_stale(message)) return true;
    if (!listener) {
        bounce(message, port_has_listener(sender) ? REJECT_BY_CONSUMER : REJECT_NO_LISTENER);
        return true;
    }
    if (listener->backlog == 0) return false;
    listener->backlog--;
    struct id *id = id_create(listener->file, sender->port_space, sender->qp_type);
    id->state = REQUEST_RECEIVED;
    id->here = sender->there;
    id->there = sender->here;
    id->device = sender->peer_device;
    id->peer_device = sender->device;
    id->has_route = sender->qp_type != IBV_QPT_UD;
    id->mtu = sender->mtu;
    id->retry_count = sender->retry_count;
    id->type_of_service = sender->type_of_service;
    learn_of_peer(id, message);
    struct rdma_ucm_event_resp event = event_for(message);
    event.id = id->handle;
    id_report(listener, EVENT_CONNECT_REQUEST, 0, event);
    return true;
}

static void take_reply(struct id *id, const struct message *message) {
    struct rdma_ucm_event_resp event = event_for(message);
    if (bounce_if_stale(message)) return;
    learn_of_peer(id, message);
    if (id->qp_type != IBV_QPT_UD) return report(id, REPLY_RECEIVED, EVENT_CONNECT_RESPONSE, 0, event);
    event.param.ud.qp_num = id->peer_qp;
    event.param.ud.qkey = DATAGRAM_QKEY;
    event.param.ud.ah_attr = path_to_peer(id);
    report(id, ENDED, EVENT_ESTABLISHED, 0, event);
}

static void end_disconnecting(struct id *id, int status) {
    if (!id || id->state != DISCONNECT_SENT) return;
    report(id, ENDED, EVENT_DISCONNECTED, status, (struct rdma_ucm_event_resp){0});
    message_send(id, TIMEWAIT_EXIT);
}

static void take_disconnect(struct id *id, const struct message *message) {
    if (id && (id->state == ESTABLISHED || id->state == REPLY_SENT || id->state == DISCONNECT_SENT)) {
        bool crossed = id->state == DISCONNECT_SENT;
        report(id, DISCONNECT_RECEIVED, EVENT_DISCONNECTED, 0, (struct rdma_ucm_event_resp){0});
        if (crossed) end_disconnecting(sender_of(message), 0);
    } else if (!id || id->state >= ENDED) {
        // The kernel answers for a connection that is gone.
        end_disconnecting(sender_of(message), 0);
    }
}

// False if the message has to wait.
static bool arrive(const struct message *message) {
    if (!link_is_up(message->sender.device, message->sender.peer_device)) return false;
    if (message->kind == REQUEST) return take_request(message);
    struct id *id = receiver_of(message);
    if (message->kind == DISCONNECT) take_disconnect(id, message);
    if (!id) return true;
    if (message->kind == REPLY && id->state == REQUEST_SENT) take_reply(id, message);
    if (message->kind == READY && id->state == REPLY_SENT)
        report(id, ESTABLISHED, EVENT_ESTABLISHED, 0, (struct rdma_ucm_event_resp){0});
    if (message->kind == REJECT) take_reject(id, message->reason, event_for(message));
    if (message->kind == DISCONNECT_REPLY) end_disconnecting(id, 0);
    return true;
}

static void expire(const struct message *message) {
    struct id *id = sender_of(message);
    struct rdma_ucm_event_resp event = {0};
    if (!id) return;
    if (message->kind == DISCONNECT_TIMEOUT) end_disconnecting(id, -ETIMEDOUT);
    if (message->kind == TIMEWAIT_EXIT) id_report(id, EVENT_TIMEWAIT_EXIT, 0, event);
    if ((message->kind == REQUEST && id->state == REQUEST_SENT) ||
        (message->kind == REPLY && id->state == REPLY_SENT)) {
        report(id, ENDED, EVENT_UNREACHABLE, -ETIMEDOUT, event);
    }
}

bool cm_run(void) {
    bool worked = false;
    uint64_t time = now();
    for (struct message **link = &first; *link;) {
        if (time >= (*link)->due) {
            expire(*link);
        } else if (is_timer((*link)->kind) || !arrive(*link)) {
            link = &(*link)->next;
            continue;
        }
        drop(link);
        worked = true;
    }
    return worked;
}
