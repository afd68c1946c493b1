// The commands that send the connection manager's messages.
#include "cm.h"

static int send_with_data(struct id *id, enum message_kind kind, const struct rdma_ucm_conn_param *parameters,
                          struct rdma_ucm_ece ece) {
    if (parameters->private_data_len > private_data_room(id, kind)) return EINVAL;
    if (kind == REQUEST || kind == REPLY) {
        id->responder_resources = parameters->responder_resources;
        id->initiator_depth = parameters->initiator_depth;
    }
    struct message *message = message_send(id, kind);
    message->parameters = *parameters;
    memset(message->parameters.private_data + parameters->private_data_len, 0,
           RDMA_MAX_PRIVATE_DATA - parameters->private_data_len);
    message->parameters.private_data_len = private_data_room(id, kind);
    message->parameters.rnr_retry_count = MIN(parameters->rnr_retry_count, 7);
    message->ece = ece;
    return 0;
}

int connect_id(struct cm_command *command) {
    const struct rdma_ucm_connect *in = command->in;
    struct id *id = command->id;
    if (!in->conn_param.valid || id->state != ROUTE_RESOLVED) return EINVAL;
    id->retry_count = MIN(in->conn_param.retry_count, 7);
    int error = send_with_data(id, REQUEST, &in->conn_param, in->ece);
    if (!error) id->state = REQUEST_SENT;
    return error;
}

static struct message *send_reject(struct id *id, uint32_t reason) {
    struct message *message = message_send(id, REJECT);
    message->reason = reason;
    id->state = ENDED;
    return message;
}

static bool can_reject(const struct id *id) { return id->state >= REQUEST_SENT && id->state <= REPLY_RECEIVED; }

// The connecting side confirms a reply with the same command, without parameters.
int accept_id(struct cm_command *command) {
    const struct rdma_ucm_accept *in = command->in;
    struct id *id = command->id;
    int error = id->state == (in->conn_param.valid ? REQUEST_RECEIVED : REPLY_RECEIVED) ? 0 : EINVAL;
    if (!error && in->conn_param.valid) error = send_with_data(id, REPLY, &in->conn_param, in->ece);
    if (error) {
        if (can_reject(id)) send_reject(id, REJECT_BY_CONSUMER);
    } else if (in->conn_param.valid) {
        id->user_handle = in->uid;
        id->state = id->qp_type == IBV_QPT_UD ? ENDED : REPLY_SENT;
    } else {
        message_send(id, READY);
        id->state = ESTABLISHED;
    }
    return error;
}

int reject_id(struct cm_command *command) {
    const struct rdma_ucm_reject *in = command->in;
    struct id *id = command->id;
    uint32_t reason = in->reason ?: REJECT_BY_CONSUMER;
    if (reason != REJECT_BY_CONSUMER && reason != REJECT_ECE) return EINVAL;
    if (!can_reject(id) || in->private_data_len > private_data_room(id, REJECT)) return EINVAL;
    memcpy(send_reject(id, reason)->parameters.private_data, in->private_data, in->private_data_len);
    return 0;
}

struct id *id_with_peer(const struct device *device, uint32_t qp_number) {
    FOR_EACH(struct id, id, &ids) {
        bool connected = id->state >= REQUEST_RECEIVED && id->state < ENDED && id->qp_type != IBV_QPT_UD;
        if (connected && id->peer_device == device && id->peer_qp == qp_number) return id;
    }
    return NULL;
}

void start_disconnecting(struct id *id) {
    message_send(id, DISCONNECT);
    message_send(id, DISCONNECT_TIMEOUT);
    id->state = DISCONNECT_SENT;
}

// It asks to disconnect, or answers the peer's asking. The side that asked hears nothing until that answer comes.
int disconnect_id(struct cm_command *command) {
    struct id *id = command->id;
    if (id->state < REQUEST_SENT) return EINVAL;
    if (id->state == ESTABLISHED) {
        start_disconnecting(id);
    } else if (id->state == DISCONNECT_RECEIVED) {
        message_send(id, DISCONNECT_REPLY);
        message_send(id, TIMEWAIT_EXIT);
        id->state = ENDED;
    }
    return 0;
}

int notify_established(struct cm_command *command) {
    struct id *id = command->id;
    if (id->state != REPLY_SENT) return id->state == ESTABLISHED ? EISCONN : EINVAL;
    id->state = ESTABLISHED;
    id_report(id, EVENT_ESTABLISHED, 0, (struct rdma_ucm_event_resp){0});
    return 0;
}

void handshake_abandon(struct id *id) {
    messages_cancel(id);
    if (can_reject(id)) send_reject(id, id->state == REQUEST_SENT ? REJECT_TIMEOUT : REJECT_BY_CONSUMER);
    if (id->state == ESTABLISHED) message_send(id, DISCONNECT);
    if (id->state == DISCONNECT_RECEIVED) message_send(id, DISCONNECT_REPLY);
}
