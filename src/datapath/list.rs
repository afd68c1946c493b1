//! Giving the device the list of requests that a batch has written down.

use std::ops::Range;

use super::direct::{Direct, efa, mlx5};
use super::send::Path;
use super::verbs::{WorkRequest, kinds};
use crate::ledger::PostFailure;
use crate::request::Transport;

/// Posts `requests`, which are of these [`kinds`]. A failure comes with the first that the device is known not to have.
///
/// # Safety
/// `T` is the queue pair's transport. The ledger has admitted each request, and all that it names is still alive.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) unsafe fn post_list<T: Transport>(
    path: &mut Path,
    requests: Range<*mut WorkRequest>,
    kinds: u32,
) -> Result<(), (PostFailure, *mut WorkRequest)> {
    macro_rules! by_kind {
        ($write:ident, $queue:ident) => {
            match kinds {
                kinds::WRITE => $write::<{ kinds::WRITE }>($queue, requests),
                kinds::SEND => $write::<{ kinds::SEND }>($queue, requests),
                kinds::READ => $write::<{ kinds::READ }>($queue, requests),
                _ => $write::<{ kinds::OTHER }>($queue, requests),
            }
        };
    }
    // SAFETY: the caller's promise, and there is a request if there is a kind.
    unsafe {
        match &mut path.direct {
            _ if kinds == 0 => {}
            Direct::Efa(queue) if T::SCALABLE => by_kind!(write_efa, queue),
            _ if T::SCALABLE => return path.provider.post_scalable_batch(requests, kinds),
            Direct::Mlx5(queue) => by_kind!(write_mlx5, queue),
            _ => return path.provider.post_batch(requests, kinds),
        }
    }
    Ok(())
}

/// # Safety
/// As for [`post_list`], and there is at least one request.
#[inline(never)]
unsafe fn write_efa<const KINDS: u32>(queue: &mut efa::Sq, requests: Range<*mut WorkRequest>) {
    let plain_opcode = (KINDS != kinds::OTHER).then_some(KINDS.ilog2());
    // SAFETY: the caller's promise.
    unsafe {
        let all = std::slice::from_raw_parts(requests.start, requests.end.offset_from_unsigned(requests.start));
        queue.post_all(all.iter().map(|request| request.read_scalable(plain_opcode)));
    }
}

/// # Safety
/// There is at least one request, and each is as [`mlx5::Sq::post`] asks.
#[inline(never)]
unsafe fn write_mlx5<const KINDS: u32>(queue: &mut mlx5::Sq, requests: Range<*mut WorkRequest>) {
    let plain_opcode = (KINDS != kinds::OTHER).then_some(KINDS.ilog2());
    // SAFETY: the caller's promise.
    unsafe {
        if requests.start.add(1) == requests.end {
            return write_alone(queue, &*requests.start);
        }
        queue.post_with(false, |writer| {
            let mut request = requests.start;
            loop {
                let (id, header, list) = (*request).read(plain_opcode);
                let entry = writer.write_any(id, &header, &list);
                request = request.add(1);
                if request == requests.end {
                    return entry;
                }
            }
        });
    }
}

/// # Safety
/// As for [`mlx5::Sq::post`].
#[inline(never)]
unsafe fn write_alone(queue: &mut mlx5::Sq, request: &WorkRequest) {
    // SAFETY: the caller's promise.
    unsafe {
        let (id, header, list) = request.read(None);
        queue.post(id, &header, &list);
    }
}
