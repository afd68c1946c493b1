//! The rings of an mlx5 card, which `mlx5dv_init_obj` finds. Every number in them is big-endian.

mod cq;
mod recv;
mod send;

pub(in crate::datapath) use cq::{Cq, CqLayout};
pub(in crate::datapath) use recv::Rq;
pub(in crate::datapath) use send::{QpLayout, Sq};
