// Where the rest of the model hands over to an EFA device.
#pragma once
#include "../objects.h"

struct command;

// Writes the driver's answer to the opening of a device, and returns its size.
size_t efa_describe_context(const struct device *device, void *out);
int efa_carry_out(const char *name, struct command *command);
// Why the driver would not register one more region with these rights, or 0.
int efa_check_region(const struct device *device, uint32_t access);
bool efa_run(struct device *device);

// For orders.
const char *efa_set(struct device *device, const char *name, const char *value);
// Ends the queue pair's requests as if nobody had answered them.
void efa_give_up(struct qp *qp);
// Lets the packets of a queue pair, or with NO_QP those of all, arrive, the newest first.
void efa_release(const struct device *from, uint32_t qp_number);
uint32_t efa_held(const struct device *from);
