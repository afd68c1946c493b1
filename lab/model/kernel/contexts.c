// Open devices: their handles, their event channels and their end.
#include "uverbs.h"

// What a channel's file is for, so that it can be told of its device's removal.
static struct file *claim_spare(const struct caller *caller) {
    caller->spare->context = caller->file->context;
    return caller->spare;
}

int context_open(struct file *file, struct mlx5_ib_alloc_ucontext_resp *out) {
    if (file->context) return EINVAL;
    struct context *context = NEW(struct context, .device = &devices[file->node], .process = file->process);
    context->number = table_add(&context->device->contexts, context);
    file->context = context;

    // With `tot_bfregs` left at 0, the provider allocates doorbell pages as it needs them, as on Linux 5.7 and later.
    *out = (struct mlx5_ib_alloc_ucontext_resp){
        .qp_tab_size = MAX_OBJECTS,
        .bf_reg_size = 512,
        .cache_line_size = 64,
        .max_sq_desc_sz = MAX_SEND_ENTRY,
        .max_rq_desc_sz = MAX_RECV_ENTRY,
        .max_send_wqebb = MAX_DEPTH,
        .max_recv_wr = MAX_DEPTH,
        .max_srq_recv_wr = MAX_DEPTH,
        .num_ports = 1,
        .comp_mask = MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_CORE_CLOCK_OFFSET |
                     MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_DUMP_FILL_MKEY | MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_ECE,
        .response_length = sizeof(struct mlx5_ib_alloc_ucontext_resp),
        .cqe_version = 1,
        .cmds_supp_uhw = MLX5_USER_CMDS_SUPP_UHW_QUERY_DEVICE | MLX5_USER_CMDS_SUPP_UHW_CREATE_AH,
        .clock_info_versions = 1 << MLX5_IB_CLOCK_INFO_V1,
        .log_uar_size = 12,
        .num_uars_per_page = 1,
        .dump_fill_mkey = NULL_KEY,
    };
    return 0;
}

int context_open_events(const struct caller *caller) {
    if (caller->file->context->events) return EOPNOTSUPP;
    if (!caller->spare) return RESULT_OPEN_SPARE;
    caller->file->context->events = file_hold(claim_spare(caller));
    return 0;
}

int create_comp_channel(struct command *command) {
    struct ib_uverbs_create_comp_channel_resp *out = command->out;
    if (!command->caller->spare) return RESULT_OPEN_SPARE;
    out->fd = claim_spare(command->caller)->fd;
    return 0;
}

int alloc_pd(struct command *command) {
    struct ib_uverbs_alloc_pd_resp *out = command->out;
    struct mlx5_ib_alloc_pd_resp *driver = command->driver_out;
    out->pd_handle = driver->pdn = object_add(command->context, NEW(struct object, .users = 0), KIND_PD, NULL);
    return 0;
}

int dealloc_pd(struct command *command) {
    const struct ib_uverbs_dealloc_pd *in = command->in;
    return object_destroy(command->context, in->pd_handle, KIND_PD, NULL);
}

uint32_t object_add(struct context *context, void *added, enum kind kind, void (*release)(struct object *)) {
    struct object *object = added;
    object->kind = kind;
    object->context = context;
    object->release = release;
    return object->handle = table_add(&context->handles, object);
}

void *object_get(const struct context *context, uint32_t handle, enum kind kind) {
    struct object *object = table_get(&context->handles, handle);
    return object && object->kind == kind ? object : NULL;
}

static void destroy(struct object *object) {
    if (object->context->events) file_purge(object->context->events, object, NULL);
    table_remove(&object->context->handles, object->handle);
    if (object->release) object->release(object);
    free(object);
}

int object_destroy(struct context *context, uint32_t handle, enum kind kind, uint32_t *reported) {
    struct object *object = object_get(context, handle, kind);
    if (!object) return EINVAL;
    if (object->users) return EBUSY;
    if (reported) *reported = object->async_events_reported;
    destroy(object);
    return 0;
}

void object_raise(struct object *object, enum ibv_event_type type) {
    struct ib_uverbs_async_event_desc event = {.element = object->user_handle, .event_type = type};
    if (object->context && object->context->events)
        file_push(object->context->events, object, &object->async_events_reported, &event, sizeof event);
}

void device_raise(struct device *device, enum ibv_event_type type) {
    struct ib_uverbs_async_event_desc event = {.element = type == IBV_EVENT_DEVICE_FATAL ? 0 : 1, .event_type = type};
    FOR_EACH(struct context, context, &device->contexts) {
        if (context->events) file_push(context->events, NULL, NULL, &event, sizeof event);
    }
}

static void disassociate(struct context *context) {
    for (enum kind kind = 0; kind < KINDS; kind++) {
        FOR_EACH(struct object, object, &context->handles) {
            if (object->kind == kind) destroy(object);
        }
    }
    files_disassociate(context);
    table_remove(&context->device->contexts, context->number);
    context->disassociated = true;
}

void contexts_disassociate(struct device *device) {
    device_raise(device, IBV_EVENT_DEVICE_FATAL);
    FOR_EACH(struct context, context, &device->contexts) disassociate(context);
}

void uverbs_close(struct file *file) {
    struct context *context = file->context;
    if (!context) return;
    if (!context->disassociated) disassociate(context);
    if (context->events) file_release(context->events);
    free(context->handles.entries);
    free(context);
}
