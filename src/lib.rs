//! Safe RDMA verbs at the cost of C.
