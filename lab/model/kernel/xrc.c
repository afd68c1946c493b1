// XRC domains. Those that are opened with the same file are one domain, in any process.
#include <fcntl.h>
#include <sys/stat.h>

#include "uverbs.h"

static struct table domains;

static void release(struct object *object) {
    struct xrc_domain *domain = ((struct xrcd *)object)->domain;
    if (--domain->handles) return;
    table_remove(&domains, domain->number);
    free(domain);
}

static struct xrc_domain *named_by(const struct device *device, const struct stat *file) {
    FOR_EACH(struct xrc_domain, domain, &domains) {
        if (domain->device == device && domain->inode == file->st_ino && domain->file_system == file->st_dev)
            return domain;
    }
    return NULL;
}

int open_xrcd(struct command *command) {
    const struct ib_uverbs_open_xrcd *in = command->in;
    struct ib_uverbs_open_xrcd_resp *out = command->out;
    struct device *device = command->context->device;
    struct xrc_domain *domain = NULL;
    struct stat file = {0};
    if ((int)in->fd != -1) {
        if (stat(descriptor_path(command->caller, in->fd), &file) < 0) return EBADF;
        domain = named_by(device, &file);
        if (!domain && !(in->oflags & O_CREAT)) return EAGAIN;
        if (domain && in->oflags & O_EXCL) return EINVAL;
    }
    if (!domain) {
        domain = NEW(struct xrc_domain, .file_system = file.st_dev, .inode = file.st_ino, .device = device);
        domain->number = table_add(&domains, domain);
    }
    domain->handles++;
    out->xrcd_handle = object_add(command->context, NEW(struct xrcd, .domain = domain), KIND_XRCD, release);
    return 0;
}

int close_xrcd(struct command *command) {
    const struct ib_uverbs_close_xrcd *in = command->in;
    return object_destroy(command->context, in->xrcd_handle, KIND_XRCD, NULL);
}
