// Reaching memory through keys. Every access is checked when it happens, so a region can end under a request.
#include "card.h"

// Where checked bytes are. With no region, nowhere: that is the null region.
struct place {
    const struct key *region;
    uint64_t address;
};

struct key *key_with_index(const struct device *device, uint32_t value) {
    return table_get(&device->keys, value >> 8);
}

static bool translate(struct accessor accessor, uint32_t value, uint64_t address, uint64_t length, uint32_t rights,
                      struct place *place) {
    if (value == NULL_KEY && !(rights & ~IBV_ACCESS_LOCAL_WRITE)) {
        *place = (struct place){0};
        return true;
    }
    const struct key *key = key_with_index(accessor.qp->device, value);
    if (!key || key->value != value || key->pd != accessor.pd || key->unbound) return false;
    if ((key->access & rights) != rights || !key_covers(key, address, length)) return false;
    *place = (struct place){key, key->start + (address - key->iova)};
    if (!key->window_type) return true;

    // A window names its region only by key, and takes whichever region has that key now.
    const struct key *region = key_with_index(accessor.qp->device, key->region);
    if (!region || region->window_type || (key->qp_number != NO_QP && key->qp_number != accessor.qp->number))
        return false;
    bool writes = rights & ~IBV_ACCESS_REMOTE_READ;
    return translate(accessor, key->region, place->address, length, writes ? IBV_ACCESS_LOCAL_WRITE : 0, place);
}

bool memory_allows(struct accessor accessor, uint32_t key, uint64_t address, uint64_t length, uint32_t rights) {
    return translate(accessor, key, address, length, rights, &(struct place){0});
}

bool memory_move(struct accessor accessor, uint32_t key, uint64_t address, void *data, uint64_t length, uint32_t rights,
                 bool writes) {
    // Programs watch the last word of a WRITE to see that it has landed.
    enum { TAIL = 8 };
    struct place place;
    if (!translate(accessor, key, address, length, rights, &place)) return false;
    if (!place.region) {
        if (!writes) memset(data, 0, length);
    } else if (place.region->dmabuf) {
        char *bytes = place.region->dmabuf + place.address;
        memcpy(writes ? bytes : data, writes ? data : bytes, length);
    } else {
        struct process *process = place.region->object.context->process;
        // Without pinned pages, an address that is not mapped is a page fault that fails.
        if (!place.region->pinned && !pages_are_mapped(process->pid, place.address, length, writes)) return false;
        if (writes) dma_write(process, place.address, data, length, TAIL);
        else dma_read(process, data, place.address, length);
    }
    return true;
}

// A list ends early at the invalid key. A length of 0 means 2 GiB.
void segments_parse(struct segments *segments, const void *from, size_t count) {
    segments->count = segments->length = 0;
    for (const struct mlx5_wqe_data_seg *segment = from; count--; segment++) {
        struct ibv_sge parsed = {be64toh(segment->addr), be32toh(segment->byte_count) ?: 1u << 31,
                                 be32toh(segment->lkey)};
        if (parsed.lkey == MLX5_INVALID_LKEY) break;
        segments->list[segments->count++] = parsed;
        segments->length += parsed.length;
    }
}

bool segments_move(struct accessor accessor, const struct segments *segments, uint64_t offset, void *data,
                   uint64_t length, uint32_t rights) {
    for (uint64_t at = 0, moved = 0; at < segments->count && moved < length; at++) {
        const struct ibv_sge *segment = &segments->list[at];
        if (offset >= segment->length) {
            offset -= segment->length;
            continue;
        }
        uint64_t step = MIN(segment->length - offset, length - moved), address = segment->addr + offset;
        if (!(data ? memory_move(accessor, segment->lkey, address, (char *)data + moved, step, rights, rights != 0)
                   : memory_allows(accessor, segment->lkey, address, step, rights))) {
            return false;
        }
        moved += step;
        offset = 0;
    }
    return true;
}
