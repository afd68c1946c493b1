//! Safe RDMA verbs at the cost of C.

pub mod sys;
