// The kernel's commands on /dev/infiniband/uverbs*. Each returns 0 or an error number.
#pragma once
#include "../objects.h"

struct command {
    const struct caller *caller;
    struct context *context;
    bool extended;
    // The core's parts and the driver's. What the program left out reads as zeros.
    const void *in, *driver_in;
    void *out, *driver_out;
};

// uverbs.c

bool is_command(const char *name);
// Why the kernel would not carry out a command of that name now, or 0.
int refusal(const struct file *file, const char *name);

// ioctl.c

bool is_method(const char *name);

// contexts.c

int context_open(struct file *file, struct mlx5_ib_alloc_ucontext_resp *out);
int context_open_events(const struct caller *caller);
int create_comp_channel(struct command *command);
int alloc_pd(struct command *command);
int dealloc_pd(struct command *command);
// Gives a new object a handle, and returns that.
uint32_t object_add(struct context *context, void *object, enum kind kind, void (*release)(struct object *));
void *object_get(const struct context *context, uint32_t handle, enum kind kind);
// `reported`, unless null, gets the number of the object's asynchronous events that the program has read.
int object_destroy(struct context *context, uint32_t handle, enum kind kind, uint32_t *reported);
// Destroys every object of the device's, and has every later command fail.
void contexts_disassociate(struct device *device);

// queries.c

int query_device(struct command *command);
int query_port(struct command *command);

// memory.c

int reg_mr(struct command *command);
int rereg_mr(struct command *command);
int dereg_mr(struct command *command);
int alloc_mw(struct command *command);
int dealloc_mw(struct command *command);
struct dmabuf_range {
    int fd;
    uint64_t offset, length, iova;
};
int reg_dmabuf_mr(const struct caller *caller, struct object *pd, struct dmabuf_range range, uint32_t access,
                  struct key **made);
int advise_mr(struct object *pd, enum ibv_advise_mr_advice advice, const struct ibv_sge *range);

// cq.c

int create_cq(struct command *command);
int resize_cq(struct command *command);
int modify_cq(struct command *command);
int destroy_cq(struct command *command);
// Either form of the command, as the extended one.
struct ib_uverbs_ex_create_cq extended_create_cq(const struct command *command);
// The completion channel behind a descriptor, or null for -1. False if the descriptor is something else.
bool find_channel(const struct command *command, int fd, struct file **channel);
// Takes a completion queue that ends off its channel and its device.
void cq_forget(struct cq *cq);

// qp.c and transitions.c

int create_qp(struct command *command);
int open_qp(struct command *command);
int destroy_qp(struct command *command);
int attach_mcast(struct command *command);
int detach_mcast(struct command *command);
int modify_qp(struct command *command);
int query_qp(struct command *command);
struct qp *qp_get(const struct context *context, uint32_t handle);
struct ib_uverbs_ex_create_qp extended_create_qp(const struct command *command);
void answer_create_qp(struct command *command, const struct ib_uverbs_ex_create_qp *in, uint32_t handle,
                      uint32_t number);
// Whether there is such a change of state, and it may come with exactly these attributes.
bool is_transition(enum ibv_qp_type type, enum ibv_qp_state from, enum ibv_qp_state to, uint32_t mask);

// addresses.c

int create_ah(struct command *command);
int destroy_ah(struct command *command);
int check_destination(const struct device *device, const struct ib_uverbs_qp_dest *destination);

// srq.c

int create_srq(struct command *command);
int create_xsrq(struct command *command);
int modify_srq(struct command *command);
int query_srq(struct command *command);
int destroy_srq(struct command *command);

// xrc.c

int open_xrcd(struct command *command);
int close_xrcd(struct command *command);
