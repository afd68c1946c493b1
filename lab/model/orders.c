// A test's orders: a line of words on the socket "orders", answered with "ok" and any results, or with "error".
// docs/model.md lists them.
#include <sys/socket.h>
#include <unistd.h>

#include "card/card.h"
#include "cm/cm.h"
#include "efa/hooks.h"
#include "kernel/uverbs.h"

struct order {
    struct device *device;
    char *const *words; // Those after the device. Missing ones are empty.
    FILE *results;
};

struct refusal {
    uint32_t number;
    char command[32];
    int error;
    unsigned long times;
};

int ordered_refusal(struct device *device, const char *command) {
    FOR_EACH(struct refusal, refusal, &device->refusals) {
        if (strcmp(refusal->command, command) != 0) continue;
        int error = refusal->error;
        if (--refusal->times == 0) {
            table_remove(&device->refusals, refusal->number);
            free(refusal);
        }
        return error;
    }
    return 0;
}

static bool is(const char *word, const char *expected) { return strcasecmp(word, expected) == 0; }

static bool parse_number(const char *word, unsigned long *number) {
    char *end;
    *number = strtoul(word, &end, 0);
    return *word >= '0' && *word <= '9' && !*end;
}

static int error_named(const char *name) {
    static const struct {
        const char *name;
        int number;
    } errors[] = {{"EAGAIN", EAGAIN}, {"EBUSY", EBUSY}, {"EINVAL", EINVAL},         {"EIO", EIO},
                  {"ENOMEM", ENOMEM}, {"EPERM", EPERM}, {"EOPNOTSUPP", EOPNOTSUPP}, {"ETIMEDOUT", ETIMEDOUT}};
    for (size_t at = 0; at < COUNT(errors); at++) {
        if (is(name, errors[at].name)) return errors[at].number;
    }
    return 0;
}

// Each of these returns what is wrong with the order, or null.

static const char *fail(struct order order) {
    struct refusal refusal = {.error = error_named(order.words[1]), .times = 1};
    if (!is_command(order.words[0])) return "the kernel has no such command; they are named like destroy_qp";
    if (!refusal.error) return "the error is EAGAIN, EBUSY, EINVAL, EIO, ENOMEM, EOPNOTSUPP, EPERM or ETIMEDOUT";
    if (is(order.words[2], "always")) refusal.times = ULONG_MAX;
    else if (*order.words[2] && (!parse_number(order.words[2], &refusal.times) || !refusal.times))
        return "the count is a number from 1, or 'always'";
    struct refusal *kept = NEW(struct refusal, .error = refusal.error, .times = refusal.times);
    snprintf(kept->command, sizeof kept->command, "%s", order.words[0]);
    kept->number = table_add(&order.device->refusals, kept);
    return NULL;
}

static const char *port(struct order order) {
    bool down = is(order.words[0], "down");
    if (!down && !is(order.words[0], "up")) return "a port is 'up' or 'down'";
    // EFA's driver raises no events.
    if (order.device->port_down != down && !order.device->is_efa)
        device_raise(order.device, down ? IBV_EVENT_PORT_ERR : IBV_EVENT_PORT_ACTIVE);
    order.device->port_down = down;
    return NULL;
}

static const char *remove_device(struct order order) {
    cm_remove_device(order.device);
    cm_run();
    contexts_disassociate(order.device);
    sysfs_withdraw(order.device);
    order.device->removed = true;
    return NULL;
}

static const char *add_device(struct order order) {
    if (!order.device->removed) return "that device has not been removed";
    order.device->removed = order.device->failed = false;
    sysfs_publish(order.device);
    return NULL;
}

static const char *fatal(struct order order) {
    order.device->failed = true;
    if (!order.device->is_efa) device_raise(order.device, IBV_EVENT_DEVICE_FATAL);
    return NULL;
}

static const char *set(struct order order) {
    const char *name = order.words[0], *value = order.words[1];
    unsigned long number;
    bool numeric = parse_number(value, &number);
    if (order.device->is_efa && !is(name, "guid")) return efa_set(order.device, name, value);
    if (is(name, "scatter") && (is(value, "checked") || is(value, "unchecked"))) {
        order.device->unchecked_scatter = is(value, "unchecked");
    } else if (is(name, "mtu") && numeric && number >= 256 && number <= 4096 && powerof2(number)) {
        order.device->mtu = __builtin_ctz(number / 128);
    } else if (is(name, "guid") && numeric) {
        order.device->guid = number;
        if (!order.device->removed) sysfs_publish(order.device);
    } else {
        return "the settings are 'scatter checked|unchecked', 'mtu 256|512|1024|2048|4096' and 'guid NUMBER'";
    }
    return NULL;
}

enum traffic { CUT, MEND, HOLD, RELEASE, EXHAUST };

static const char *steer(struct order order, enum traffic what) {
    struct device *device = order.device;
    unsigned long number = NO_QP;
    bool all = is(order.words[0], "all");
    if (!all && (!parse_number(order.words[0], &number) || number >= NO_QP))
        return "name a queue pair's number, or 'all'";
    // The packets of a queue pair outlast it.
    if (!all && what != RELEASE && !table_get(&device->qps, number)) return "the device has no such queue pair";
    if (all && (what == CUT || what == MEND)) device->all_cut = what == CUT;
    if (all && (what == HOLD || what == RELEASE)) device->all_held = what == HOLD;
    FOR_EACH(struct qp, qp, &device->qps) {
        if (!all && qp->number != number) continue;
        if (what == MEND || (what == CUT && !all)) qp->cut = what == CUT;
        if (what == RELEASE || (what == HOLD && !all)) qp->held = what == HOLD;
        if (what == EXHAUST) (device->is_efa ? efa_give_up : requester_give_up)(qp);
    }
    if (what == RELEASE) (device->is_efa ? efa_release : fabric_release)(device, number);
    return NULL;
}

static const char *cut(struct order order) { return steer(order, CUT); }
static const char *mend(struct order order) { return steer(order, MEND); }
static const char *hold(struct order order) { return steer(order, HOLD); }
static const char *release(struct order order) { return steer(order, RELEASE); }
static const char *exhaust(struct order order) { return steer(order, EXHAUST); }

static const char *count(struct order order) {
    static const char *const names[KINDS] = {
        [KIND_MW] = "mw", [KIND_QP] = "qp",     [KIND_SRQ] = "srq", [KIND_CQ] = "cq",
        [KIND_MR] = "mr", [KIND_XRCD] = "xrcd", [KIND_AH] = "ah",   [KIND_PD] = "pd",
    };
    unsigned long pid = 0, objects[KINDS] = {0}, pinned = 0, identifiers = 0, listeners = 0;
    if (*order.words[0] && !parse_number(order.words[0], &pid)) return "a process is named by its id";
    FOR_EACH(struct context, context, &order.device->contexts) {
        if (pid && (unsigned long)context->process->pid != pid) continue;
        FOR_EACH(struct object, object, &context->handles) {
            const struct key *key = (struct key *)object;
            objects[object->kind == KIND_OPENED_QP ? KIND_QP : object->kind]++;
            if (object->kind == KIND_MR && key->pinned) pinned += pages_of(key->start, key->length) * getpagesize();
        }
    }
    // An identifier that listens on every device counts on each.
    FOR_EACH(struct id, id, &ids) {
        if ((pid && (unsigned long)id->file->process->pid != pid) || (id->device && id->device != order.device))
            continue;
        identifiers++;
        listeners += id->state == LISTENING;
    }
    for (enum kind kind = 0; kind < KINDS; kind++) {
        if (names[kind]) fprintf(order.results, " %s=%lu", names[kind], objects[kind]);
    }
    fprintf(order.results, " cm_id=%lu listening=%lu pinned_kib=%lu held=%u", identifiers, listeners, pinned / 1024,
            fabric_held(order.device) + efa_held(order.device));
    return NULL;
}

static const char *describe(struct order order) {
    unsigned long value;
    const struct key *key = parse_number(order.words[0], &value) ? key_with_index(order.device, value) : NULL;
    if (!key || key->value != value) return "the device has no such key";
    fprintf(order.results, " access=%u address=%lu length=%lu prefetched=%lu", key->access, key->iova, key->length,
            key->prefetched);
    return NULL;
}

static const struct {
    const char *name;
    const char *(*obey)(struct order order);
} orders[] = {
    {"port", port},         {"remove", remove_device},
    {"add", add_device},    {"fatal", fatal},
    {"fail", fail},         {"set", set},
    {"cut", cut},           {"mend", mend},
    {"hold", hold},         {"release", release},
    {"exhaust", exhaust},   {"count", count},
    {"describe", describe},
};

static const char *obey(char *line, FILE *results) {
    char *words[5];
    for (size_t at = 0; at < COUNT(words); at++) words[at] = strtok(at ? NULL : line, " \t\r\n") ?: "";
    for (size_t at = 0; at < COUNT(orders); at++) {
        if (!is(words[0], orders[at].name)) continue;
        for (struct device *device = devices; device < devices + DEVICES; device++) {
            if (is(words[1], device->name)) return orders[at].obey((struct order){device, words + 2, results});
        }
        return devices->is_efa ? "the second word is a device, from efa_0 to efa_3"
                               : "the second word is a device, from mlx5_0 to mlx5_3";
    }
    return "the orders are port, remove, add, fatal, fail, set, cut, mend, hold, release, exhaust, count and describe";
}

// Everything else stands still meanwhile, so a client that sends no line is not waited for long.
void orders_serve(int listener) {
    char line[256] = "", *results = NULL;
    size_t size;
    int client = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    setsockopt(client, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){.tv_sec = 5}, sizeof(struct timeval));
    FILE *input = fdopen(client, "r"), *output = open_memstream(&results, &size);
    if (!input || !output) die("cannot take an order: %m");
    const char *fault = fgets(line, sizeof line, input) ? obey(line, output) : "no order came";
    fclose(output);
    if (fault) dprintf(client, "error: %s\n", fault);
    else dprintf(client, "ok%s\n", results);
    free(results);
    fclose(input);
}
