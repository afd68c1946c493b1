//! The command line.

mod address;
mod command;
mod optional;
mod quantity;
pub mod selftest;
mod transfer;

pub use self::address::{Address, tcp_side};
pub use self::command::{
    Command, ConnectionArgs, FlowArgs, Inline, MeasureArgs, OutputArgs, RepeatArgs, ServerSettings,
};
pub use self::selftest::SelftestArgs;
pub use self::transfer::TransferArgs;
