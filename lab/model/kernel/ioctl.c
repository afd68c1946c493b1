// The methods that can do more than their form as a write, or have none. For any other, rdma-core takes EPROTONOSUPPORT
// as its cue to use write.
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/mlx5_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <unistd.h>

#include "../efa/hooks.h"
#include "uverbs.h"

enum { MAX_ATTRIBUTES = 16 };

struct method {
    const struct caller *caller;
    struct context *context;
    struct ib_uverbs_attr attributes[MAX_ATTRIBUTES + 1]; // The last stands for one that is missing.
    uint16_t count;
};

static struct ib_uverbs_attr *attribute(struct method *method, uint16_t id) {
    for (uint16_t at = 0; at < method->count; at++) {
        if (method->attributes[at].attr_id == id) return &method->attributes[at];
    }
    return &method->attributes[MAX_ATTRIBUTES];
}

// A value of up to eight bytes travels in the attribute itself, and so does a handle.
static uint64_t number(struct method *method, uint16_t id) {
    struct ib_uverbs_attr *found = attribute(method, id);
    uint32_t short_value;
    memcpy(&short_value, &found->data, sizeof short_value);
    return found->len == sizeof short_value ? short_value : found->data;
}

static int answer(struct method *method, uint16_t id, const void *bytes, size_t size) {
    struct ib_uverbs_attr *found = attribute(method, id);
    found->flags |= UVERBS_ATTR_F_VALID_OUTPUT;
    return copy_out(method->caller->pid, found->data, bytes, MIN(size, found->len)) ? 0 : EFAULT;
}

// The provider of rdma-core 28 cannot allocate doorbell pages as it needs them, and gets its registers with the context.
static void give_doorbells(struct method *method, struct mlx5_ib_alloc_ucontext_resp *out) {
    struct mlx5_ib_alloc_ucontext_req_v2 wanted = {0};
    const struct ib_uverbs_attr *given = attribute(method, UVERBS_ATTR_UHW_IN);
    if (!copy_in(method->caller->pid, &wanted, given->data, MIN(sizeof wanted, given->len))) return;
    if (wanted.lib_caps & MLX5_LIB_CAP_DYN_UAR) return;
    out->tot_bfregs = wanted.total_num_bfregs;
    out->num_dyn_bfregs = 1024;
}

static int get_context(struct method *method) {
    struct mlx5_ib_alloc_ucontext_resp driver;
    uint32_t vectors = COMPLETION_VECTORS;
    uint64_t support = IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS;
    int error = context_open(method->caller->file, &driver);
    const struct device *device = &devices[method->caller->file->node];
    if (!device->is_efa) give_doorbells(method, &driver);
    size_t size = device->is_efa ? efa_describe_context(device, &driver) : sizeof driver;
    return error
               ?: answer(method, UVERBS_ATTR_UHW_OUT, &driver, size)
               ?: answer(method, UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, &vectors, sizeof vectors)
               ?: answer(method, UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT, &support, sizeof support);
}

static int alloc_async_fd(struct method *method) {
    int error = context_open_events(method->caller);
    if (!error) attribute(method, UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE)->data_s64 = method->context->events->fd;
    return error;
}

static struct ibv_gid_entry gid_at(const struct device *device, uint32_t index) {
    struct ibv_gid_entry entry = {.gid_index = index, .port_num = 1, .gid_type = device->gids[index].type};
    memcpy(&entry.gid, &device->gids[index].gid, sizeof entry.gid);
    // The first interface of every network namespace is `lo`.
    entry.ndev_ifindex = device->ethernet ? 1 : 0;
    return entry;
}

static int query_gid_table(struct method *method) {
    const struct device *device = method->context->device;
    struct ibv_gid_entry table[COUNT(device->gids)];
    uint64_t count = device->gid_count;
    if (number(method, UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE) != sizeof *table) return EINVAL;
    if (attribute(method, UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES)->len < count * sizeof *table) return EINVAL;
    for (uint32_t index = 0; index < count; index++) table[index] = gid_at(device, index);
    return answer(method, UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, table, count * sizeof *table)
               ?: answer(method, UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, &count, sizeof count);
}

static int query_gid_entry(struct method *method) {
    uint64_t index = number(method, UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX);
    uint64_t length = method->context->device->is_efa ? 1 : GID_TABLE_LENGTH;
    if (number(method, UVERBS_ATTR_QUERY_GID_ENTRY_PORT) != 1 || index >= length) return EINVAL;
    if (index >= method->context->device->gid_count) return ENODATA;
    struct ibv_gid_entry entry = gid_at(method->context->device, index);
    return answer(method, UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, &entry, sizeof entry);
}

static int register_dmabuf(struct method *method) {
    struct object *pd = object_get(method->context, number(method, UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE), KIND_PD);
    struct dmabuf_range range = {
        number(method, UVERBS_ATTR_REG_DMABUF_MR_FD),
        number(method, UVERBS_ATTR_REG_DMABUF_MR_OFFSET),
        number(method, UVERBS_ATTR_REG_DMABUF_MR_LENGTH),
        number(method, UVERBS_ATTR_REG_DMABUF_MR_IOVA),
    };
    struct key *key;
    int error = reg_dmabuf_mr(method->caller, pd, range, number(method, UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS), &key);
    if (error) return error;
    attribute(method, UVERBS_ATTR_REG_DMABUF_MR_HANDLE)->data = key->object.handle;
    return answer(method, UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY, &key->value, sizeof key->value)
               ?: answer(method, UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY, &key->value, sizeof key->value);
}

static int advise(struct method *method) {
    struct object *pd = object_get(method->context, number(method, UVERBS_ATTR_ADVISE_MR_PD_HANDLE), KIND_PD);
    const struct ib_uverbs_attr *list = attribute(method, UVERBS_ATTR_ADVISE_MR_SGE_LIST);
    int error = pd && list->len > 0 ? 0 : EINVAL;
    for (size_t at = 0; at < list->len && !error; at += sizeof(struct ibv_sge)) {
        struct ibv_sge range;
        if (!copy_in(method->caller->pid, &range, list->data + at, sizeof range)) return EFAULT;
        error = advise_mr(pd, number(method, UVERBS_ATTR_ADVISE_MR_ADVICE), &range);
    }
    return error;
}

// A page of doorbell registers.
static int alloc_uar(struct method *method) {
    uint32_t handle = object_add(method->context, NEW(struct object, .users = 0), KIND_UAR, NULL);
    uint32_t length = getpagesize();
    uint64_t offset = (uint64_t)length * (MLX5_IB_MMAP_WC_PAGE << 8);
    attribute(method, MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE)->data = handle;
    return answer(method, MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET, &offset, sizeof offset)
               ?: answer(method, MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, &length, sizeof length)
               ?: answer(method, MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, &handle, sizeof handle);
}

static int free_uar(struct method *method) {
    return object_destroy(method->context, number(method, MLX5_IB_ATTR_UAR_OBJ_DESTROY_HANDLE), KIND_UAR, NULL);
}

#define METHOD(object, method, name) \
    { object, method, #name, name }

static const struct {
    uint16_t object, method;
    const char *name;
    int (*carry_out)(struct method *method);
} methods[] = {
    METHOD(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT, get_context),
    METHOD(UVERBS_OBJECT_ASYNC_EVENT, UVERBS_METHOD_ASYNC_EVENT_ALLOC, alloc_async_fd),
    METHOD(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_TABLE, query_gid_table),
    METHOD(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY, query_gid_entry),
    METHOD(UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR, register_dmabuf),
    METHOD(UVERBS_OBJECT_MR, UVERBS_METHOD_ADVISE_MR, advise),
    METHOD(MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_ALLOC, alloc_uar),
    METHOD(MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_DESTROY, free_uar),
};

bool is_method(const char *name) {
    for (size_t at = 0; at < COUNT(methods); at++) {
        if (strcmp(methods[at].name, name) == 0) return true;
    }
    return false;
}

int64_t uverbs_ioctl(const struct caller *caller, uint64_t address) {
    struct ib_uverbs_ioctl_hdr header;
    if (!copy_in(caller->pid, &header, address, sizeof header)) return -EFAULT;
    for (size_t at = 0; at < COUNT(methods); at++) {
        if (methods[at].object != header.object_id || methods[at].method != header.method_id) continue;
        struct method method = {caller, caller->file->context, .count = header.num_attrs};
        size_t size = method.count * sizeof *method.attributes;
        if (method.count > MAX_ATTRIBUTES) return -EINVAL;
        if (!copy_in(caller->pid, method.attributes, address + sizeof header, size)) return -EFAULT;
        int error = refusal(caller->file, methods[at].name) ?: methods[at].carry_out(&method);
        if (error) return as_result(error);
        return copy_out(caller->pid, address + sizeof header, method.attributes, size) ? 0 : -EFAULT;
    }
    return -EPROTONOSUPPORT;
}
