//! Two ends of the protocol, joined in memory and driven in random orders. No test here needs a device.
//!
//! A failing test prints its seed. `RDMA_VERBS_SEED` takes other seeds, as `7` or `1..=100000`.

mod hostile;
mod properties;
mod simulated;
mod world;
