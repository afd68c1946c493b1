/*
 * verbs.h hides these four symbols behind macros of the same name, and the symbols alone keep an older behaviour.
 * bindgen cannot see a macro, so each is expanded here into a function, which src/sys/macros.rs declares.
 */
#include <infiniband/verbs.h>

/* build.rs defines SHIM_SUFFIX. `##` takes `name` as written, so the macro of that name is not expanded here. */
#define JOIN(name, suffix) name##suffix
#define WITH_SUFFIX(name, suffix) JOIN(name, suffix)
#define SHIM(name) WITH_SUFFIX(macro_##name, SHIM_SUFFIX)

struct ibv_device **SHIM(ibv_get_device_list)(int *num_devices)
{
	return ibv_get_device_list(num_devices);
}

int SHIM(ibv_query_port)(struct ibv_context *context, uint8_t port_num, struct ibv_port_attr *port_attr)
{
	return ibv_query_port(context, port_num, port_attr);
}

struct ibv_mr *SHIM(ibv_reg_mr)(struct ibv_pd *pd, void *addr, size_t length, unsigned int access)
{
	return ibv_reg_mr(pd, addr, length, access);
}

struct ibv_mr *SHIM(ibv_reg_mr_iova)(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned int access)
{
	return ibv_reg_mr_iova(pd, addr, length, iova, access);
}
