// Regions and windows.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../efa/hooks.h"
#include "uverbs.h"

static int check_access(uint32_t access) {
    uint32_t known = (IBV_ACCESS_HUGETLB << 1) - 1;
    bool peers_write = access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC);
    if (access & ~(known | IB_UVERBS_ACCESS_OPTIONAL_RANGE)) return EINVAL;
    return peers_write && !(access & IBV_ACCESS_LOCAL_WRITE) ? EINVAL : 0;
}

static int check_driver(const struct key *region) {
    const struct device *device = region->pd->context->device;
    return device->is_efa ? efa_check_region(device, region->access) : 0;
}

static bool is_writable(uint32_t access) { return access & (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND); }

static void unpin(struct key *key) {
    if (key->pinned) unpin_pages(key->object.context->process, key->start, key->length);
}

static void release(struct object *object) {
    struct key *key = (struct key *)object;
    unpin(key);
    if (key->dmabuf) munmap(key->dmabuf, key->dmabuf_size);
    table_remove(&object->context->device->keys, key->value >> 8);
    key->pd->users--;
}

// The driver keeps a cache of keys, so a new region gets the very key of one that was just deregistered.
static struct key *add(struct key description, enum kind kind) {
    struct key *key = NEW(struct key, .value = 0);
    struct context *context = description.pd->context;
    *key = description;
    uint32_t index = table_add(&context->device->keys, key);
    key->value = index << 8 | (index * 37 & 0xff);
    key->pd->users++;
    object_add(context, key, kind, release);
    return key;
}

// Checks a region of the program's own memory, and accounts for its pages.
static int admit(struct key *region) {
    if (!region->pd || (region->start ^ region->iova) % getpagesize() || check_access(region->access)) return EINVAL;
    if (check_driver(region)) return check_driver(region);
    region->pinned = !(region->access & IBV_ACCESS_ON_DEMAND);
    if (region->pinned) {
        return pin_pages(region->pd->context->process, region->start, region->length, is_writable(region->access));
    }
    bool implicit = region->start == 0 && region->length == UINT64_MAX;
    return (implicit ? region->iova == 0 : region->length > 0 && region->length < UINT64_C(1) << 47) ? 0 : EINVAL;
}

int reg_mr(struct command *command) {
    const struct ib_uverbs_reg_mr *in = command->in;
    struct ib_uverbs_reg_mr_resp *out = command->out;
    struct key region = {
        .pd = object_get(command->context, in->pd_handle, KIND_PD),
        .access = in->access_flags,
        .iova = in->hca_va,
        .length = in->length,
        .start = in->start,
    };
    int error = admit(&region);
    if (error) return error;
    struct key *key = add(region, KIND_MR);
    out->mr_handle = key->object.handle;
    out->lkey = out->rkey = key->value;
    return 0;
}

// The key stays, as it does when the driver can change the region in place.
int rereg_mr(struct command *command) {
    const struct ib_uverbs_rereg_mr *in = command->in;
    struct ib_uverbs_rereg_mr_resp *out = command->out;
    struct key *key = object_get(command->context, in->mr_handle, KIND_MR);
    if (!key || key->dmabuf || !in->flags || in->flags & ~IBV_REREG_MR_FLAGS_SUPPORTED) return EINVAL;
    struct key changed = *key;
    if (in->flags & IBV_REREG_MR_CHANGE_PD) changed.pd = object_get(command->context, in->pd_handle, KIND_PD);
    if (in->flags & IBV_REREG_MR_CHANGE_ACCESS) changed.access = in->access_flags;
    if (in->flags & IBV_REREG_MR_CHANGE_TRANSLATION) {
        changed.start = in->start;
        changed.length = in->length;
        changed.iova = in->hca_va;
        int error = admit(&changed);
        if (error) return error;
        unpin(key);
    } else if (!changed.pd || check_access(changed.access)) {
        return EINVAL;
    } else if (is_writable(changed.access) && !is_writable(key->access)) {
        return EACCES; // The pages were not pinned for writing.
    }
    key->pd->users--;
    changed.pd->users++;
    *key = changed;
    out->lkey = out->rkey = key->value;
    return 0;
}

// The kernel does not know which windows are bound to a region, so none keeps it.
int dereg_mr(struct command *command) {
    const struct ib_uverbs_dereg_mr *in = command->in;
    return object_destroy(command->context, in->mr_handle, KIND_MR, NULL);
}

// A memfd stands for a dma-buf, which only a driver could export. The card reaches it without the program's mappings.
static int map_dmabuf(const char *path, struct key *region) {
    struct stat status;
    if (stat(path, &status) < 0) return EBADF;
    if (!S_ISREG(status.st_mode)) return EINVAL;
    int own = open(path, O_RDWR | O_CLOEXEC);
    region->dmabuf_size = status.st_size;
    bool fits = region->start <= region->dmabuf_size && region->length <= region->dmabuf_size - region->start;
    region->dmabuf = MAP_FAILED;
    if (fits && fcntl(own, F_GET_SEALS) >= 0) {
        region->dmabuf = mmap(NULL, region->dmabuf_size, PROT_READ | PROT_WRITE, MAP_SHARED, own, 0);
    }
    close(own);
    return region->dmabuf == MAP_FAILED ? EINVAL : 0;
}

int reg_dmabuf_mr(const struct caller *caller, struct object *pd, struct dmabuf_range range, uint32_t access,
                  struct key **made) {
    struct key region = {.pd = pd, .access = access, .iova = range.iova, .length = range.length, .start = range.offset};
    if (!pd || range.length == 0 || (range.offset ^ range.iova) % getpagesize() || check_access(access)) return EINVAL;
    int error = check_driver(&region) ?: map_dmabuf(descriptor_path(caller, range.fd), &region);
    if (!error) *made = add(region, KIND_MR);
    return error;
}

// The card never misses a page, so only the checks are left of prefetching.
int advise_mr(struct object *pd, enum ibv_advise_mr_advice advice, const struct ibv_sge *range) {
    struct key *key = table_get(&pd->context->device->keys, range->lkey >> 8);
    if (advice > IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT) return EOPNOTSUPP;
    if (!key || key->value != range->lkey || !(key->access & IBV_ACCESS_ON_DEMAND)) return ENOENT;
    if (key->pd != pd || (advice == IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE && !is_writable(key->access))) return EPERM;
    if (!key_covers(key, range->addr, range->length)) return EFAULT;
    key->prefetched += range->length;
    return 0;
}

int alloc_mw(struct command *command) {
    const struct ib_uverbs_alloc_mw *in = command->in;
    struct ib_uverbs_alloc_mw_resp *out = command->out;
    struct object *pd = object_get(command->context, in->pd_handle, KIND_PD);
    if (!pd || (in->mw_type != IBV_MW_TYPE_1 && in->mw_type != IBV_MW_TYPE_2)) return EINVAL;
    struct key *key =
        add((struct key){.pd = pd, .window_type = in->mw_type, .unbound = true, .qp_number = NO_QP}, KIND_MW);
    // Windows are not cached: each new one takes the next value of a counter for its low byte.
    static uint8_t variant;
    key->value = (key->value & ~0xffu) | variant++;
    out->mw_handle = key->object.handle;
    out->rkey = key->value;
    return 0;
}

int dealloc_mw(struct command *command) {
    const struct ib_uverbs_dealloc_mw *in = command->in;
    return object_destroy(command->context, in->mw_handle, KIND_MW, NULL);
}
