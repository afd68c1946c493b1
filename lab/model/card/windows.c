// Memory windows. The provider binds and invalidates one with a UMR entry, which rewrites chosen fields of its key.
#include "card.h"

struct umr_entry {
    struct mlx5_wqe_ctrl_seg control;
    struct mlx5_wqe_umr_ctrl_seg umr;
    struct mlx5_wqe_mkey_context_seg fields;
};

static uint32_t access_of(uint8_t flags) {
    return (flags & MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_LOCAL_WRITE ? IBV_ACCESS_LOCAL_WRITE : 0) |
           (flags & MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_REMOTE_WRITE ? IBV_ACCESS_REMOTE_WRITE : 0) |
           (flags & MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_REMOTE_READ ? IBV_ACCESS_REMOTE_READ : 0) |
           (flags & MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_ATOMIC ? IBV_ACCESS_REMOTE_ATOMIC : 0);
}

// The entry names the window by the index in its key alone. The region is not looked at until a peer uses the window.
int window_change(struct qp *qp) {
    const struct umr_entry *entry = (const void *)qp->request.bytes;
    const struct mlx5_wqe_umr_klm_seg *range = (const void *)(qp->request.bytes + sizeof *entry);
    bool binds = entry->umr.klm_octowords;
    if (qp->request.size < sizeof *entry + (binds ? sizeof *range : 0) ||
        !(entry->umr.flags & MLX5_WQE_UMR_CTRL_FLAG_INLINE)) {
        violation(qp->doorbell.process, "%s rejects a UMR entry of queue pair %u", qp->device->name, qp->number);
        return MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR;
    }
    struct key *window = key_with_index(qp->device, be32toh(entry->control.imm));
    if (!window || !window->window_type || window->pd != qp->pd) return MLX5_CQE_SYNDROME_MW_BIND_ERR;
    if (!window->unbound) {
        bool foreign = entry->umr.flags & MLX5_WQE_UMR_CTRL_FLAG_CHECK_QPN && window->qp_number != qp->number;
        if (foreign || entry->umr.flags & MLX5_WQE_UMR_CTRL_FLAG_CHECK_FREE) return MLX5_CQE_SYNDROME_MW_BIND_ERR;
    }

    uint64_t mask = be64toh(entry->umr.mkey_mask);
    uint32_t qp_and_key = be32toh(entry->fields.qpn_mkey);
    if (mask & MLX5_WQE_UMR_CTRL_MKEY_MASK_FREE) window->unbound = entry->fields.free & MLX5_WQE_MKEY_CONTEXT_FREE;
    if (mask & MLX5_WQE_UMR_CTRL_MKEY_MASK_MKEY) window->value = (window->value & ~0xffu) | (qp_and_key & 0xff);
    if (mask & MLX5_WQE_UMR_CTRL_MKEY_MASK_QPN) window->qp_number = qp_and_key >> 8;
    if (!binds) return 0;
    window->access = access_of(entry->fields.access_flags);
    window->iova = be64toh(entry->fields.start_addr);
    window->length = MIN(be64toh(entry->fields.len), be32toh(range->byte_count));
    window->region = be32toh(range->mkey);
    window->start = be64toh(range->address);
    return 0;
}

bool window_invalidate_remotely(struct accessor accessor, uint32_t value) {
    struct key *window = key_with_index(accessor.qp->device, value);
    if (!window || window->window_type != IBV_MW_TYPE_2 || window->value != value || window->pd != accessor.pd)
        return false;
    if (!window->unbound && window->qp_number != accessor.qp->number) return false;
    window->unbound = true;
    return true;
}
