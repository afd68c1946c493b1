//! The errors for work requests that fail their checks. All of this is off the fast path.

use super::limits::{Limits, Violation};
use crate::completion::Op;
use crate::device::{Context, Features};
use crate::error::{Error, error};
use crate::ledger::NoRoom;

/// What a refusal needs to know of its queue.
pub(crate) struct QueueInfo<'a> {
    pub(crate) context: &'a Context,
    pub(crate) limits: &'a Limits,
    pub(crate) op: Op,
    pub(crate) depth: u32,
    /// The builder's type and method that set `max_sge`, and the most that the device allows there.
    pub(crate) sge_setting: (&'static str, &'static str, u32),
    pub(crate) datagram: bool,
}

impl QueueInfo<'_> {
    #[cold]
    pub(crate) fn explain(&self, violation: Violation) -> Error {
        let Self { context, limits, op, .. } = *self;
        let device = context.name();
        match violation {
            Violation::NoRoom(NoRoom::Closed) => error!(NotConnected, "cannot post {op}: the queue is closed"),
            Violation::NoRoom(NoRoom::Full) => Error::full(op != Op::Recv, self.depth),
            Violation::Segments(count) => self.too_many(count),
            Violation::Inline(len) => error!(
                InlineTooLarge,
                "cannot post {op} with {len} bytes inline: a plain slice goes inline, and this queue pair was created \
                 with max_inline = {} (post a Buf or a Span; for some hundred bytes at most, raise it with \
                 QpBuilder::max_inline, up to the Pd::max_inline of {device})",
                limits.max_inline
            ),
            Violation::Length(len) if self.datagram && op != Op::Recv => error!(
                MessageTooLarge,
                "cannot post a datagram of {len} bytes: the MTU on {device} is {} (split it, or use a connection)",
                limits.max_len
            ),
            Violation::Length(len) if op == Op::Send && limits.max_datagram < limits.max_len => error!(
                MessageTooLarge,
                "cannot post a SEND of {len} bytes: {device} takes at most {} in one (split it, or use a WRITE)",
                limits.max_datagram
            ),
            Violation::Length(len) => error!(
                MessageTooLarge,
                "cannot post {op} of {len} bytes: {device} takes at most {} in one request (split it into several)",
                limits.max_len
            ),
            Violation::OtherDomain => error!(
                InvalidInput,
                "cannot post {op}: a buffer belongs to another protection domain (allocate it from the queue's Pd)"
            ),
            Violation::OtherQueue => error!(
                InvalidInput,
                "cannot post {op}: a span or destination is attached to another queue (attach it to this one too)"
            ),
            Violation::PastRemote { len, remote } => error!(
                OutOfBounds,
                "cannot post {op} of {len} bytes: the remote slice has only {remote} (shorten the local data, with \
                 Buf::set_len or a smaller span)"
            ),
            Violation::ReadSink => error!(
                Unsupported,
                "cannot post a READ into memory that peers cannot write: {device} lacks Features::READ_INTO_BUF (read \
                 into a span of a Shared from Pd::alloc_for_reads, or one with Access::REMOTE_WRITE)"
            ),
            Violation::NotOnHost if op == Op::Recv => error!(
                Unsupported,
                "cannot post a receive into a DeviceRegion: the provider of {device} copies short messages with the \
                 processor (raise QpBuilder::max_recv_sge to 2, run with MLX5_SCATTER_TO_CQE=0, or fill the region by \
                 WRITE or READ)"
            ),
            Violation::NotOnHost if !matches!(op, Op::Send | Op::Write) => error!(
                Unsupported,
                "cannot post {op} into a DeviceRegion: for a queue pair that C code made, the provider of {device} may \
                 copy the result with the processor (run with MLX5_SCATTER_TO_CQE=0, or use QpBuilder::build)"
            ),
            Violation::NotOnHost => error!(
                Unsupported,
                "cannot send a raw packet from a DeviceRegion: the provider of {device} may read it with the processor"
            ),
            Violation::NoReadDepth => error!(
                Unsupported,
                "cannot post {op}: this connection's READ depth is 0 (raise QpBuilder::read_depth on both sides)"
            ),
            Violation::AtomicResult(len) => {
                error!(InvalidInput, "cannot post {op}: its result needs exactly 8 bytes, and was given {len}")
            }
            Violation::AtomicTarget(addr) => {
                error!(InvalidInput, "cannot post {op}: the remote address {addr:#x} is not a multiple of 8")
            }
            Violation::Flags => error!(
                Unsupported,
                "cannot post {op} that is fenced or solicited: {device} has neither (in place of a fence, wait for the \
                 earlier request's completion)"
            ),
            Violation::NotOneSegment => error!(
                Unsupported,
                "cannot post a WRITE that is inline or has several segments: on {device} it takes one Buf or one Span"
            ),
            Violation::Lacks(feature @ Features::SCALABLE_READ) => {
                context.lacks(feature, "READ, which only some instance types have")
            }
            Violation::Lacks(feature @ Features::SCALABLE_WRITE) => {
                context.lacks(feature, "WRITE, which needs rdma-core 46 or later and an instance type that has it")
            }
            Violation::Lacks(feature @ Features::ATOMICS) => context.lacks(feature, "atomics"),
            Violation::Lacks(feature @ Features::IMMEDIATES) => context.lacks(feature, "immediate values"),
            Violation::Lacks(feature) => context.lacks(feature, "send with invalidate"),
        }
    }

    fn too_many(&self, count: usize) -> Error {
        let (op, device, max_sge_rd) = (self.op, self.context.name(), self.context.capabilities().max_sge_rd);
        let (builder, setting, most) = self.sge_setting;
        let reason = match op {
            Op::CompareSwap | Op::FetchAdd => "its result is one segment of 8 bytes".to_owned(),
            Op::Read if count > max_sge_rd as usize => {
                format!("{device} has max_sge_rd = {max_sge_rd} (post a READ for each segment)")
            }
            _ => format!(
                "this queue was created with {setting} = {} ({device} allows up to {most}; raise it with \
                 {builder}::{setting})",
                self.limits.max_sge
            ),
        };
        error!(TooManySegments, "cannot post {op} of {count} segments: {reason}")
    }
}
