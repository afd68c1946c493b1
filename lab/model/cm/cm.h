// rdma_cm: the kernel's commands on /dev/infiniband/rdma_cm, and the InfiniBand connection manager beneath them.
#pragma once
#include "../model.h"

// After the C library's header of addresses, which the kernel's then gives way to.
#include <rdma/rdma_user_cm.h>

// librdmacm's header cannot stand beside the kernel's, which lacks these.
enum cm_event {
    EVENT_ADDR_RESOLVED,
    EVENT_ADDR_ERROR,
    EVENT_ROUTE_RESOLVED,
    EVENT_ROUTE_ERROR,
    EVENT_CONNECT_REQUEST,
    EVENT_CONNECT_RESPONSE,
    EVENT_CONNECT_ERROR,
    EVENT_UNREACHABLE,
    EVENT_REJECTED,
    EVENT_ESTABLISHED,
    EVENT_DISCONNECTED,
    EVENT_DEVICE_REMOVAL,
    EVENT_MULTICAST_JOIN,
    EVENT_MULTICAST_ERROR,
    EVENT_ADDR_CHANGE,
    EVENT_TIMEWAIT_EXIT,
};

enum { DATAGRAM_QKEY = 0x01234567, PACKET_LIFETIME = 16, ACK_TIMEOUT = 18, HOP_LIMIT = 64 };

enum id_state {
    IDLE,
    BOUND,
    LISTENING,
    ADDRESS_RESOLVED,
    ROUTE_RESOLVED,
    // From here on, the states of the connection manager.
    REQUEST_SENT,
    REQUEST_RECEIVED,
    REPLY_SENT,
    REPLY_RECEIVED,
    ESTABLISHED,
    DISCONNECT_SENT,
    DISCONNECT_RECEIVED,
    ENDED,
    REMOVED,
};

// An IPv4 address is kept mapped into IPv6.
struct endpoint {
    sa_family_t family;
    in_port_t port;
    struct in6_addr ip;
};

struct id {
    uint32_t handle, events_reported;
    uint64_t user_handle;
    uint64_t serial, peer_serial; // Messages name identifiers by these, which are never used again.
    struct file *file;
    enum id_state state;
    uint16_t port_space;
    enum ibv_qp_type qp_type;
    struct endpoint here, there;
    struct device *device, *peer_device;
    bool owns_port, reuses_address, family_only, family_only_set, has_route;
    uint8_t type_of_service, ack_timeout;
    uint32_t backlog;

    // What the handshake has settled.
    enum ibv_mtu mtu;
    uint32_t psn, peer_psn, peer_qp;
    uint8_t responder_resources, initiator_depth, retry_count, rnr_retry_count;
};

struct cm_command {
    const struct caller *caller;
    struct id *id;
    const void *in;
    void *out;
};

// ucma.c

extern struct table ids;
struct id *id_create(struct file *file, uint16_t port_space, enum ibv_qp_type qp_type);
// `event` may have its parameters filled in.
void id_report(struct id *id, enum cm_event type, int status, struct rdma_ucm_event_resp event);
void cm_remove_device(const struct device *device);

// addresses.c

struct endpoint endpoint_from(const void *socket_address);
int bind_address(struct cm_command *command);
int bind_ip(struct cm_command *command);
int resolve_ip(struct cm_command *command);
int resolve_address(struct cm_command *command);
int resolve_route(struct cm_command *command);
int set_path(struct cm_command *command);
int listen_for_requests(struct cm_command *command);
struct id *listener_for(uint16_t port_space, const struct endpoint *destination);

// paths.c

uint8_t gid_index(const struct device *device, const struct endpoint *endpoint);
int query(struct cm_command *command);
int query_route(struct cm_command *command);
int init_qp_attr(struct cm_command *command);
struct ib_uverbs_ah_attr path_to_peer(const struct id *id);

// handshake.c and messages.c

int connect_id(struct cm_command *command);
int accept_id(struct cm_command *command);
int reject_id(struct cm_command *command);
int disconnect_id(struct cm_command *command);
int notify_established(struct cm_command *command);
// The identifier that is still connected to this queue pair, or null.
struct id *id_with_peer(const struct device *device, uint32_t qp_number);
void start_disconnecting(struct id *id);
// Tells the peer of an identifier that is being destroyed.
void handshake_abandon(struct id *id);

enum message_kind { REQUEST, REPLY, READY, REJECT, DISCONNECT, DISCONNECT_REPLY, DISCONNECT_TIMEOUT, TIMEWAIT_EXIT };
enum { REJECT_TIMEOUT = 4, REJECT_NO_LISTENER = 8, REJECT_STALE = 10, REJECT_BY_CONSUMER = 28, REJECT_ECE = 35 };

struct message {
    struct message *next;
    enum message_kind kind;
    struct id sender; // As it was when it sent this.
    struct rdma_ucm_conn_param parameters;
    struct rdma_ucm_ece ece;
    uint32_t reason;
    uint64_t due; // When it is given up, or when a timer runs out.
};
uint8_t private_data_room(const struct id *id, enum message_kind kind);
struct message *message_send(const struct id *from, enum message_kind kind);
// Drops the identifier's timers, and a request of its that has not arrived.
void messages_cancel(const struct id *id);

// multicast.c

int join_group(struct cm_command *command);
int join_ip_group(struct cm_command *command);
int leave_group(struct cm_command *command);
void groups_leave_all(struct id *id);
// Moves the unread events of the identifier's groups, and counts those that were read.
uint32_t groups_migrate(const struct id *id, struct file *to);
