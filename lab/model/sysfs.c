// The files in /sys and /dev by which rdma-core finds the devices.
#include <ftw.h>
#include <glob.h>
#include <net/if.h>
#include <stdarg.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "model.h"

// The path of `name` in `folder`, within the model's folder. It is valid until the next call.
static char *path_of(const char *folder, const char *name) {
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s/%s", model_folder, folder, name);
    return path;
}

static char *with_parents(char *path) {
    for (char *slash = path + strlen(model_folder); (slash = strchr(slash + 1, '/'));) {
        *slash = 0;
        mkdir(path, 0755);
        *slash = '/';
    }
    return path;
}

PRINTF(3) static void put(const char *folder, const char *name, const char *format, ...) {
    FILE *file = fopen(with_parents(path_of(folder, name)), "we");
    if (!file) die("cannot create %s: %m", path_of(folder, name));
    va_list arguments;
    va_start(arguments, format);
    vfprintf(file, format, arguments);
    va_end(arguments);
    fputc('\n', file);
    fclose(file);
}

// Only root may create a device node, so each is a link to /dev/null and has its numbers.
static void put_node(const char *folder, const char *name) {
    struct stat null;
    if (stat("/dev/null", &null) < 0) die("cannot find /dev/null: %m");
    put(folder, "dev", "%u:%u", major(null.st_rdev), minor(null.st_rdev));
    if (symlink("/dev/null", with_parents(path_of("dev/infiniband", name))) < 0 && errno != EEXIST) {
        die("cannot create the node %s: %m", name);
    }
}

struct names {
    char node[16], verbs[64], device[64];
};

static struct names names_of(const struct device *device) {
    struct names names;
    snprintf(names.node, sizeof names.node, "uverbs%d", device->number);
    snprintf(names.verbs, sizeof names.verbs, "sys/class/infiniband_verbs/%s", names.node);
    snprintf(names.device, sizeof names.device, "sys/class/infiniband/%s", device->name);
    return names;
}

// rdma-core 28 knows no call for the GID table, and reads it here. The empty entries are left out.
static void put_gids(const char *folder, const struct device *device) {
    for (int index = 0; index < (int)device->gid_count; index++) {
        char name[64], text[48] = "";
        for (int at = 0; at < 8; at++) {
            sprintf(text + strlen(text), ":%04x", ntohs(device->gids[index].gid.s6_addr16[at]));
        }
        snprintf(name, sizeof name, "ports/1/gids/%d", index);
        put(folder, name, "%s", text + 1);
        snprintf(name, sizeof name, "ports/1/gid_attrs/types/%d", index);
        put(folder, name, device->gids[index].type == IBV_GID_TYPE_ROCE_V2 ? "RoCE v2" : "IB/RoCE v1");
        snprintf(name, sizeof name, "ports/1/gid_attrs/ndevs/%d", index);
        if (device->ethernet) put(folder, name, "lo");
    }
}

void sysfs_publish(const struct device *device) {
    struct names names = names_of(device);
    uint64_t guid = device->guid;
    put(names.device, "node_type", device->is_efa ? "7: unspecified" : "1: CA");
    put(names.device, "node_guid", "%04lx:%04lx:%04lx:%04lx", guid >> 48, guid >> 32 & 0xffff, guid >> 16 & 0xffff,
        guid & 0xffff);
    put(names.device, "board_id", "model");
    // By this, rdma-core picks the provider: the second generation of EFA, or a ConnectX-6.
    put(names.device, "device/modalias", "pci:%ssd00000000bc02sc07i00",
        device->is_efa ? "v00001D0Fd0000EFA1sv00001D0F" : "v000015B3d0000101Bsv000015B3");
    put(names.device, "ports/1/pkeys/0", "0xffff");
    put_gids(names.device, device);
    put(names.verbs, "abi_version", "1");
    put(names.verbs, "ibdev", "%s", device->name);
    put_node(names.verbs, names.node);
}

void sysfs_withdraw(const struct device *device) {
    struct names names = names_of(device);
    remove_tree(path_of(names.verbs, ""));
    remove_tree(path_of(names.device, ""));
    remove_tree(path_of("dev/infiniband", names.node));
}

// An InfiniBand port has an interface whose hardware address ends with its GID. The others' addresses are on `lo`.
static void add_interface(const struct device *device) {
    struct interface *interface = &shared_pages->interfaces[device->number];
    char folder[48], address[64] = "00:00:00:00";
    memcpy(&interface->ipv4, &device->ipv4.s6_addr[12], sizeof interface->ipv4);
    interface->ipv6 = device->ipv6;
    snprintf(interface->name, sizeof interface->name, device->lid ? "ibmodel%d" : "lo", device->number);
    if (!device->lid) return;
    for (int at = 0; at < 16; at++) sprintf(address + strlen(address), ":%02x", device->gids[0].gid.s6_addr[at]);
    snprintf(folder, sizeof folder, "sys/class/net/%s", interface->name);
    put(folder, "address", "%s", address);
    put(folder, "flags", "%#x", IFF_UP);
    put(folder, "operstate", "up");
    put(folder, "mtu", "4092");
}

// The machine's own interfaces stay visible beside the model's.
static void link_real_interfaces(void) {
    glob_t found;
    if (glob("/sys/class/net/*", 0, NULL, &found) != 0) return;
    for (char **path = found.gl_pathv; *path; path++) {
        if (symlink(*path, with_parents(path_of(".", *path))) < 0) die("cannot link to %s: %m", *path);
    }
    globfree(&found);
}

void sysfs_create(void) {
    for (int number = 0; number < DEVICES; number++) add_interface(&devices[number]);
    link_real_interfaces();
    put("sys/class/infiniband_verbs", "abi_version", "%d", IB_USER_VERBS_ABI_VERSION);
    put("sys/class/misc/rdma_cm", "abi_version", "4");
    put_node("sys/class/misc/rdma_cm", "rdma_cm");
    for (int number = 0; number < DEVICES; number++) sysfs_publish(&devices[number]);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *position) {
    (void)status, (void)kind, (void)position;
    return remove(path);
}

void remove_tree(const char *path) { nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS); }
