// Commands that arrive by write: their framing, and which function carries out which.
#include "uverbs.h"

#include "../efa/hooks.h"

struct entry {
    const char *name;
    int (*carry_out)(struct command *command);
    // The sizes of the core's parts. An extended command states them itself.
    size_t in_size, out_size;
};

#define PLAIN(code, name) [IB_USER_VERBS_CMD_##code] = {#name, name, sizeof(struct ib_uverbs_##name), 0}
#define ANSWERED(code, name, response) \
    [IB_USER_VERBS_CMD_##              \
        code] = {#name, name, sizeof(struct ib_uverbs_##name), sizeof(struct ib_uverbs_##response##_resp)}
#define EXTENDED(code, name) [IB_USER_VERBS_EX_CMD_##code] = {#name, name, 0, 0}

static const struct entry plain[] = {
    ANSWERED(QUERY_DEVICE, query_device, query_device),
    ANSWERED(QUERY_PORT, query_port, query_port),
    ANSWERED(ALLOC_PD, alloc_pd, alloc_pd),
    PLAIN(DEALLOC_PD, dealloc_pd),
    ANSWERED(CREATE_AH, create_ah, create_ah),
    PLAIN(DESTROY_AH, destroy_ah),
    ANSWERED(REG_MR, reg_mr, reg_mr),
    ANSWERED(REREG_MR, rereg_mr, rereg_mr),
    PLAIN(DEREG_MR, dereg_mr),
    ANSWERED(ALLOC_MW, alloc_mw, alloc_mw),
    PLAIN(DEALLOC_MW, dealloc_mw),
    ANSWERED(CREATE_COMP_CHANNEL, create_comp_channel, create_comp_channel),
    ANSWERED(CREATE_CQ, create_cq, create_cq),
    ANSWERED(RESIZE_CQ, resize_cq, resize_cq),
    ANSWERED(DESTROY_CQ, destroy_cq, destroy_cq),
    ANSWERED(CREATE_QP, create_qp, create_qp),
    ANSWERED(OPEN_QP, open_qp, create_qp),
    ANSWERED(QUERY_QP, query_qp, query_qp),
    PLAIN(MODIFY_QP, modify_qp),
    ANSWERED(DESTROY_QP, destroy_qp, destroy_qp),
    PLAIN(ATTACH_MCAST, attach_mcast),
    PLAIN(DETACH_MCAST, detach_mcast),
    ANSWERED(CREATE_SRQ, create_srq, create_srq),
    ANSWERED(CREATE_XSRQ, create_xsrq, create_srq),
    PLAIN(MODIFY_SRQ, modify_srq),
    ANSWERED(QUERY_SRQ, query_srq, query_srq),
    ANSWERED(DESTROY_SRQ, destroy_srq, destroy_srq),
    ANSWERED(OPEN_XRCD, open_xrcd, open_xrcd),
    PLAIN(CLOSE_XRCD, close_xrcd),
};

static const struct entry extended[] = {
    EXTENDED(QUERY_DEVICE, query_device), EXTENDED(CREATE_CQ, create_cq), EXTENDED(MODIFY_CQ, modify_cq),
    EXTENDED(CREATE_QP, create_qp),       EXTENDED(MODIFY_QP, modify_qp),
};

bool is_command(const char *name) {
    for (size_t at = 0; at < COUNT(plain) + COUNT(extended); at++) {
        const struct entry *entry = at < COUNT(plain) ? &plain[at] : &extended[at - COUNT(plain)];
        if (entry->name && strcmp(entry->name, name) == 0) return true;
    }
    return is_method(name);
}

// After an internal error the driver lets whatever tears down succeed, and fails what would need the firmware.
static bool works_on_a_failed_card(const char *name) {
    static const char *const starts[] = {"de", "close_", "free_", "modify_qp", "query_port", "query_gid"};
    for (size_t at = 0; at < COUNT(starts); at++) {
        if (strncmp(name, starts[at], strlen(starts[at])) == 0) return true;
    }
    return false;
}

int refusal(const struct file *file, const char *name) {
    struct device *device = &devices[file->node];
    if (file->context ? file->context->disassociated : device->removed) return EIO;
    if (!file->context && strcmp(name, "get_context") != 0) return EINVAL;
    if (device->failed && !works_on_a_failed_card(name)) return ENOLINK;
    return ordered_refusal(device, name);
}

enum { ROOM = 512 };

int64_t uverbs_write(const struct caller *caller, uint64_t address, size_t size) {
    // Each part is followed by zeros, which stand for the fields that an older library does not know of.
    uint64_t message[2 * ROOM / 8] = {0}, in[ROOM / 8] = {0}, out[ROOM / 8] = {0}, driver_out[ROOM / 8] = {0};
    const struct ib_uverbs_cmd_hdr *header = (void *)message;
    const struct ib_uverbs_ex_cmd_hdr *more = (void *)(header + 1);
    if (size < sizeof *header || size > ROOM) return -EINVAL;
    if (!copy_in(caller->pid, message, address, size)) return -EFAULT;

    bool is_extended = header->command & IB_USER_VERBS_CMD_FLAG_EXTENDED;
    uint32_t code = header->command & ~IB_USER_VERBS_CMD_FLAG_EXTENDED;
    if (code >= (is_extended ? COUNT(extended) : COUNT(plain))) return -EOPNOTSUPP;
    const struct entry *entry = is_extended ? &extended[code] : &plain[code];
    if (!entry->name) return -EOPNOTSUPP;

    const char *body = is_extended ? (void *)(more + 1) : (void *)more;
    size_t in_size = is_extended ? header->in_words * 8u : entry->in_size;
    size_t out_size = is_extended ? header->out_words * 8u : entry->out_size;
    size_t driver_out_size = is_extended ? more->provider_out_words * 8u : header->out_words * 4u - out_size;
    if (body + in_size > (char *)message + size || out_size > ROOM || driver_out_size > ROOM) return -EINVAL;
    memcpy(in, body, in_size);

    struct command command = {caller, caller->file->context, is_extended, in, body + in_size, out, driver_out};
    bool is_efa = devices[caller->file->node].is_efa;
    int error = refusal(caller->file, entry->name)
                    ?: (is_efa ? efa_carry_out(entry->name, &command) : entry->carry_out(&command));
    if (error) return as_result(error);
    // In both forms, the address for the response follows the header.
    if (!copy_out(caller->pid, more->response, out, out_size) ||
        !copy_out(caller->pid, more->response + out_size, driver_out, driver_out_size)) {
        return -EFAULT;
    }
    return size;
}
