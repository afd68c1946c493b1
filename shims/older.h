/*
 * What the safe layer uses and older headers lack. build.rs defines LACKS_NAME for each such name, and has the
 * functions looked up at their first call. So they work if the installed library has them, and fail if it does not.
 */

#ifdef LACKS_IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT
#define IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT 2
#endif

#ifdef LACKS_ibv_get_device_index
int ibv_get_device_index(struct ibv_device *device);
#endif

#ifdef LACKS_ibv_set_ece
struct ibv_ece {
	uint32_t vendor_id, options, comp_mask;
};
int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece);
int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece);
#endif

#ifdef LACKS_rdma_set_local_ece
int rdma_set_local_ece(struct rdma_cm_id *id, struct ibv_ece *ece);
int rdma_get_remote_ece(struct rdma_cm_id *id, struct ibv_ece *ece);
#endif

#ifdef LACKS_rdma_reject_ece
int rdma_reject_ece(struct rdma_cm_id *id, const void *private_data, uint8_t private_data_len);
#endif

#ifdef LACKS__ibv_query_gid_table
enum ibv_gid_type { IBV_GID_TYPE_IB, IBV_GID_TYPE_ROCE_V1, IBV_GID_TYPE_ROCE_V2 };
struct ibv_gid_entry {
	union ibv_gid gid;
	uint32_t gid_index, port_num, gid_type, ndev_ifindex;
};
int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port_num, uint32_t gid_index, struct ibv_gid_entry *entry,
		      uint32_t flags, size_t entry_size);
static inline int ibv_query_gid_ex(struct ibv_context *context, uint32_t port_num, uint32_t gid_index,
				   struct ibv_gid_entry *entry, uint32_t flags)
{
	return _ibv_query_gid_ex(context, port_num, gid_index, entry, flags, sizeof *entry);
}
ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries, size_t max_entries,
			     uint32_t flags, size_t entry_size);
static inline ssize_t ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries,
					  size_t max_entries, uint32_t flags)
{
	return _ibv_query_gid_table(context, entries, max_entries, flags, sizeof *entries);
}
#endif

#ifdef LACKS_ibv_reg_dmabuf_mr
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access);
#endif

#ifdef LACKS_ibv_is_fork_initialized
enum ibv_fork_status { IBV_FORK_DISABLED, IBV_FORK_ENABLED, IBV_FORK_UNNEEDED };
enum ibv_fork_status ibv_is_fork_initialized(void);
#endif

#ifdef LACKS_ibv_query_qp_data_in_order
int ibv_query_qp_data_in_order(struct ibv_qp *qp, enum ibv_wr_opcode op, uint32_t flags);
#endif
