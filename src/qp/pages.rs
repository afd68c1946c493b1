//! What the owner of a pool's pages needs of a queue pair.

use std::time::{Duration, Instant};

use super::control::QpControl;
use super::pair::Qp;
use crate::error::{Result, error};
use crate::memory::RemoteSlice;
use crate::memory::pool::InFlight;
use crate::request::{AttachedPages, PagePart, Reliable, Transport};

/// How long another thread is given to finish the destruction. One that reads events holds a queue pair for a moment.
const OTHER_THREAD: Duration = Duration::from_secs(1);

impl<T: Transport> QpControl<T> {
    /// Lets requests on this queue pair name ranges of `pages`. It makes no call to the device.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for no pages, or if their pool is not in the queue pair's
    /// domain.
    pub fn attach_pages(&self, pages: &InFlight) -> Result<AttachedPages> {
        AttachedPages::new(&self.shared().attachments, self.pd(), pages)
    }
}

impl Qp<Reliable> {
    /// Posts a READ from `remote` for each of `parts`, with one doorbell.
    ///
    /// On mlx5 and rxe the list has one completion, and each READ costs far less than it would in a
    /// [`batch`](Self::batch). Elsewhere it may have several. Each has `token`, and their
    /// [`requests`](crate::Completion::requests) add up to the number of parts.
    ///
    /// # Errors
    /// Those of [`AttachedPages::sink`] and [`post`](Self::post). The parts before the refused one have been posted.
    pub fn read_pages(
        &mut self,
        pages: &AttachedPages,
        parts: &[PagePart],
        remote: RemoteSlice,
        token: u64,
    ) -> Result<()> {
        self.send.sender.post_pages::<true>((pages, parts), remote, token)
    }

    /// Like [`read_pages`](Self::read_pages), with a WRITE to `remote` for each of `parts`.
    ///
    /// # Errors
    /// Those of [`AttachedPages::source`] and [`post`](Self::post). The parts before the refused one have been posted.
    pub fn write_pages(
        &mut self,
        pages: &AttachedPages,
        parts: &[PagePart],
        remote: RemoteSlice,
        token: u64,
    ) -> Result<()> {
        self.send.sender.post_pages::<false>((pages, parts), remote, token)
    }
}

impl<T: Transport> Qp<T> {
    /// Drops the queue pair, and tells whether that has worked. After `Ok`, the peer can reach no local memory through
    /// it.
    ///
    /// On siw, TCP can still send the data of an earlier request or READ, from the pages as they are by then.
    ///
    /// # Errors
    /// [`DeviceFailed`](crate::ErrorKind::DeviceFailed) if the queue pair still exists after a second. The device may
    /// then go on serving the peer, so do not reuse memory that the peer has been using.
    #[doc(alias = "ibv_destroy_qp")]
    pub fn destroy(self) -> Result<()> {
        let (attachments, number, context) =
            (self.shared().attachments.clone(), self.number(), self.pd().context().clone());
        drop(self);
        let deadline = Instant::now() + OTHER_THREAD;
        while attachments.has_ledgers() {
            if Instant::now() > deadline {
                return Err(error!(DeviceFailed, "{} has not destroyed queue pair {number}", context.name()));
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }
}
