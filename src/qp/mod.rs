//! Queue pairs.

pub(crate) mod ah;
pub(crate) mod attr;
pub(crate) mod batch;
pub(crate) mod builder;
pub(crate) mod capacity;
pub(crate) mod control;
pub(crate) mod create;
pub(crate) mod dislodge;
pub(crate) mod end;
pub(crate) mod endpoint;
pub mod ext;
pub(crate) mod failure;
pub(crate) mod loan;
pub(crate) mod pair;
pub(crate) mod path;
pub(crate) mod recv;
pub(crate) mod scatter_to_cqe;
pub(crate) mod send;
pub(crate) mod settings;
pub(crate) mod shared;
pub(crate) mod srq;
pub(crate) mod transition;

pub use ah::{Ah, AhAttr, Destination, Rate};
pub use attr::{QpAttr, QpInfo, QpState};
pub use batch::Batch;
pub use builder::QpBuilder;
pub use control::QpControl;
pub use endpoint::Endpoint;
pub use loan::Loan;
pub use pair::Qp;
pub use recv::RecvQueue;
pub use send::SendQueue;
pub use srq::{Srq, SrqBuilder, SrqInfo};

pub(crate) use ext::tuning::Ece;
pub(crate) use shared::QpShared;
pub(crate) use shared::WeakQp;
