//! Posting the work requests that bind and invalidate memory windows.

use std::ptr::NonNull;
use std::sync::Arc;

use super::direct::Direct;
use super::handle::not_served;
use super::send::{Path, Sender};
use super::verbs::WindowRequest;
use crate::completion::Op;
use crate::error::{Refused, Result, error};
use crate::ledger::{Binding, OpenWindows};
use crate::memory::{Access, Buf, Mw, MwType, Registration, RemoteSlice};
use crate::request::Violation;
use crate::sys;

impl Sender {
    /// Binds `window` to the length of `buf`. The queue pair's receives complete where `windows` are.
    pub(crate) fn bind(
        &mut self,
        (window, buf): (Mw, Buf),
        access: Access,
        token: u64,
        windows: &Arc<OpenWindows>,
    ) -> Result<Arc<Binding>, Refused<(Mw, Buf)>> {
        let key = self.checks.limits.pd_key;
        let checked = if window.pd().key() != key || buf.pd().key() != key {
            Err(error!(InvalidInput, "cannot lend: the window, the buffer and the queue pair must be in one domain"))
        } else if buf.is_empty() {
            Err(error!(InvalidInput, "cannot lend an empty buffer: set its length first"))
        } else {
            self.check_room(Op::Lend)
        };
        // SAFETY: the binding holds the buffer for longer than its own region, or leaks it, and that region gives peers
        // no rights. The window is alive, and is ours alone until the binding is returned.
        unsafe {
            let flags = sys::IBV_ACCESS_LOCAL_WRITE | sys::IBV_ACCESS_MW_BIND;
            let register = || Registration::new(buf.pd(), NonNull::from(&*buf), flags);
            let needs_own = buf.pd().context().quirks().unbounded_windows;
            let own_region = match checked.and_then(|()| needs_own.then(register).transpose()) {
                Ok(region) => region,
                Err(error) => return Err(Refused { error, value: (window, buf) }),
            };
            let (raw, sge) = (window.as_raw(), buf.sge(false));
            let remote = RemoteSlice { addr: sge.addr, len: sge.length.into(), rkey: sys::ibv_inc_rkey((*raw).rkey) };
            let mr = own_region.as_ref().map_or(buf.as_raw(), Registration::as_raw);
            let info =
                sys::ibv_mw_bind_info { mr, addr: remote.addr, length: remote.len, mw_access_flags: access.to_c() };
            let binding = Binding::new((window, buf, own_region), remote, self.checks.limits.queue, windows);
            let request = match binding.kind {
                MwType::One => WindowRequest::BindType1(raw, info),
                MwType::Two => WindowRequest::BindType2(raw, info, remote.rkey),
            };
            if let Err(error) = self.post_on_window((Op::Lend, &binding, token), 0, request) {
                binding.note_closed();
                return Err(Refused { error, value: binding.release().expect("nobody else has had the binding") });
            }
            if binding.kind == MwType::Two {
                // The next binding must name this key, and providers update only windows of type 1.
                (*raw).rkey = remote.rkey;
            }
            Ok(binding)
        }
    }

    /// Closes the window of `binding`, once earlier READs have finished.
    pub(crate) fn invalidate(&mut self, binding: &Arc<Binding>, token: u64) -> Result<()> {
        let Some((window, mr)) = binding.as_raw().filter(|_| binding.queue == self.checks.limits.queue) else {
            return Err(error!(InvalidInput, "cannot recall a loan that this queue pair does not have: reclaim it"));
        };
        if binding.is_recalled() || binding.is_closed() {
            return Err(error!(InvalidInput, "cannot recall a loan that is recalled or closed already: reclaim it"));
        }
        self.check_room(Op::Recall)?;
        let request = match binding.kind {
            MwType::One => WindowRequest::BindType1(window, sys::ibv_mw_bind_info { mr, ..Default::default() }),
            MwType::Two => WindowRequest::Invalidate(binding.remote.rkey),
        };
        // SAFETY: there is room. The window is ended only through the loan, which the caller has borrowed, or by a
        // reset or drop of this queue pair.
        unsafe { self.post_on_window((Op::Recall, binding, token), sys::IBV_SEND_FENCE, request) }?;
        binding.note_recalled();
        Ok(())
    }

    fn check_room(&mut self, op: Op) -> Result<()> {
        let room = self.poster.cursor().room().check();
        room.map_err(|reason| self.checks.explain(&self.poster, op, Violation::NoRoom(reason)))
    }

    /// # Safety
    /// There is [room](Self::check_room), and `request` is on the binding's window, which stays alive through the call.
    unsafe fn post_on_window(
        &mut self,
        what: (Op, &Arc<Binding>, u64),
        flags: u32,
        request: WindowRequest,
    ) -> Result<()> {
        let Path { provider, direct: Direct::No } = &mut self.path else { return Err(not_served("memory windows")) };
        let (cursor, flags) = (self.poster.cursor(), flags | sys::IBV_SEND_SIGNALED);
        // SAFETY: the caller's promise, and the ledger holds the binding until the request has completed.
        unsafe { cursor.post_on_window(what, |ticket| provider.post_on_window((ticket.id, flags), request)) }
    }
}
