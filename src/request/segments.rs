//! What the data of a work request can be.

use super::attach::{Attachable, Span, Writable};
use crate::memory::{Buf, Bufs};

pub(super) mod sealed {
    use crate::ledger::Uses;
    use crate::memory::{Buf, Bufs};

    /// One piece of a request's data.
    #[derive(Debug)]
    pub struct Segment {
        pub(crate) addr: u64,
        pub(crate) len: usize,
        pub(crate) lkey: u32,
        pub(crate) origin: Origin,
        /// Whether the processor finds the bytes at `addr` too. It is constant for each type of data.
        pub(crate) on_host: bool,
    }

    #[derive(Clone, Copy, Debug)]
    pub(crate) enum Origin {
        Buf { key: usize },
        Span { queue: u64, uses: Uses, remotely_writable: bool },
        Inline,
    }

    pub trait Segments: Sized {
        const INLINE: bool = false;

        /// The data, if it is exactly one buffer.
        #[inline(always)]
        fn lone(&self) -> Option<&Buf> {
            None
        }

        /// Visits the pieces in order. `whole` asks for buffers' capacities rather than their lengths.
        fn visit(&self, whole: bool, visit: &mut impl FnMut(Segment));

        #[inline(always)]
        fn for_each_segment(&self, whole: bool, mut visit: impl FnMut(Segment)) {
            self.visit(whole, &mut visit);
        }

        /// Gives up the buffers, in order.
        #[inline(always)]
        fn into_bufs(self) -> Bufs {
            Bufs::default()
        }
    }

    /// Not inline.
    pub trait Registered {}
}

use sealed::{Origin, Registered, Segment, Segments};

/// The data that a SEND or WRITE can take.
///
/// | Type | What happens to it |
/// |---|---|
/// | [`Buf`] | moves into the queue, and comes back with the completion |
/// | [`Span`] of an attached region | is read in place |
/// | `&[u8]`, `&[u8; N]` | goes inline: copied during the call, up to [`max_inline`](crate::QpControl::max_inline) |
/// | `[T; N]` or `Vec<T>` of one of these, [`Bufs`], `&[Span]` | several segments, sent as one message |
/// | a pair, such as `(Buf, Span)` | likewise, with no inline part |
/// | `()` | no bytes |
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be posted",
    note = "post a `Buf` by value, a `Span` of an attached region, or a `&[u8]` to send inline"
)]
pub trait Gather: Segments {}

/// The memory that a receive, READ or atomic can fill. It is any [`Gather`] but inline data and spans of frozen
/// regions.
#[diagnostic::on_unimplemented(
    message = "the device cannot write into `{Self}`",
    note = "post a `Buf` by value, or a `Span` of an attached `Shared`"
)]
pub trait Scatter: Gather {}

#[inline(always)]
fn segment_of(buf: &Buf, whole: bool) -> Segment {
    let sge = buf.sge(whole);
    Segment {
        addr: sge.addr,
        len: sge.length as usize,
        lkey: sge.lkey,
        origin: Origin::Buf { key: *buf.key() },
        on_host: true,
    }
}

#[inline(always)]
fn segment_of_span<R: Attachable>(span: &Span<'_, R>) -> Segment {
    let Span { addr, len, lkey, queue, uses, remotely_writable, .. } = *span;
    Segment { addr, len, lkey, origin: Origin::Span { queue, uses, remotely_writable }, on_host: R::ON_HOST }
}

impl Segments for Buf {
    #[inline(always)]
    fn lone(&self) -> Option<&Buf> {
        Some(self)
    }

    #[inline(always)]
    fn visit(&self, whole: bool, visit: &mut impl FnMut(Segment)) {
        visit(segment_of(self, whole));
    }

    #[inline(always)]
    fn into_bufs(self) -> Bufs {
        self.into()
    }
}

impl Segments for Bufs {
    #[inline(always)]
    fn lone(&self) -> Option<&Buf> {
        let mut bufs = self.iter();
        bufs.next().filter(|_| bufs.next().is_none())
    }

    #[inline(always)]
    fn visit(&self, whole: bool, visit: &mut impl FnMut(Segment)) {
        for buf in self.iter() {
            visit(segment_of(buf, whole));
        }
    }

    #[inline(always)]
    fn into_bufs(self) -> Bufs {
        self
    }
}

impl<R: Attachable> Segments for Span<'_, R> {
    #[inline(always)]
    fn visit(&self, _: bool, visit: &mut impl FnMut(Segment)) {
        visit(segment_of_span(self));
    }
}

impl<R: Attachable> Segments for &[Span<'_, R>] {
    #[inline(always)]
    fn visit(&self, _: bool, visit: &mut impl FnMut(Segment)) {
        for span in *self {
            visit(segment_of_span(span));
        }
    }
}

impl Segments for &[u8] {
    const INLINE: bool = true;

    #[inline(always)]
    fn visit(&self, _: bool, visit: &mut impl FnMut(Segment)) {
        visit(Segment {
            addr: self.as_ptr().expose_provenance() as u64,
            len: self.len(),
            lkey: 0,
            origin: Origin::Inline,
            on_host: true,
        });
    }
}

impl<const N: usize> Segments for &[u8; N] {
    const INLINE: bool = true;

    #[inline(always)]
    fn visit(&self, whole: bool, visit: &mut impl FnMut(Segment)) {
        self.as_slice().visit(whole, visit);
    }
}

impl Segments for () {
    #[inline(always)]
    fn visit(&self, _: bool, _: &mut impl FnMut(Segment)) {}
}

macro_rules! list_of_segments {
    ([$($generics:tt)*] $list:ty) => {
        impl<T: Gather, $($generics)*> Segments for $list {
            const INLINE: bool = T::INLINE;

            #[inline(always)]
            fn visit(&self, whole: bool, visit: &mut impl FnMut(Segment)) {
                for part in self {
part.visit(whole, visit);
}
            }

            #[inline(always)]
            fn into_bufs(self) -> Bufs {
                self.into_iter().rfold(Bufs::default(), |rest, part| part.into_bufs().append(rest))
            }
        }

        impl<T: Gather, $($generics)*> Gather for $list {}
        impl<T: Scatter, $($generics)*> Scatter for $list {}
        impl<T: Registered, $($generics)*> Registered for $list {}
    };
}

list_of_segments!([const N: usize] [T; N]);
list_of_segments!([] Vec<T>);

impl<A: Gather + Registered, B: Gather + Registered> Segments for (A, B) {
    #[inline(always)]
    fn visit(&self, whole: bool, visit: &mut impl FnMut(Segment)) {
        self.0.visit(whole, visit);
        self.1.visit(whole, visit);
    }

    #[inline(always)]
    fn into_bufs(self) -> Bufs {
        self.0.into_bufs().append(self.1.into_bufs())
    }
}

impl Gather for Buf {}
impl Gather for Bufs {}
impl<R: Attachable> Gather for Span<'_, R> {}
impl<R: Attachable> Gather for &[Span<'_, R>] {}
impl Gather for &[u8] {}
impl<const N: usize> Gather for &[u8; N] {}
impl Gather for () {}
impl<A: Gather + Registered, B: Gather + Registered> Gather for (A, B) {}

impl Scatter for Buf {}
impl Scatter for Bufs {}
impl<R: Writable> Scatter for Span<'_, R> {}
impl<R: Writable> Scatter for &[Span<'_, R>] {}
impl Scatter for () {}
impl<A: Scatter + Registered, B: Scatter + Registered> Scatter for (A, B) {}

impl Registered for Buf {}
impl Registered for Bufs {}
impl<R> Registered for Span<'_, R> {}
impl<R> Registered for &[Span<'_, R>] {}
impl<A: Registered, B: Registered> Registered for (A, B) {}
