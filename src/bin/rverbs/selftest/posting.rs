//! Turns a message into a work request, for either transport, alone or in a batch.

use rdma_verbs::completion::Op;
use rdma_verbs::memory::{Buf, RemoteSlice, Shared};
use rdma_verbs::qp::{Batch, Qp, QpBuilder};
use rdma_verbs::request::{
    Carries, Connected, Gather, PostError, Reliable, Request, Scatter, Span, Transport, Unreliable, op,
};

use super::message::{FAR, Placed};

type Posted = Result<(), PostError>;

/// A queue pair or a batch.
pub trait Sink<'a, T> {
    fn put<O: 'a>(&mut self, request: Request<O, impl Gather + 'a>) -> Posted
    where
        T: Carries<O>;
}

impl<'a, T: Transport> Sink<'a, T> for Qp<T> {
    fn put<O: 'a>(&mut self, request: Request<O, impl Gather + 'a>) -> Posted
    where
        T: Carries<O>,
    {
        self.post(request)
    }
}

impl<'a, T: Transport> Sink<'a, T> for Batch<'_, 'a, T> {
    fn put<O: 'a>(&mut self, request: Request<O, impl Gather + 'a>) -> Posted
    where
        T: Carries<O>,
    {
        self.push(request)
    }
}

/// RC or UC.
pub trait Service: Connected + Carries<op::Send> + Carries<op::Write> + Sized {
    fn choose(builder: QpBuilder) -> QpBuilder<Self>;

    /// Posts a READ or an atomic.
    fn fetch<'a>(sink: &mut impl Sink<'a, Self>, it: &Placed, into: impl Scatter + 'a, from: RemoteSlice) -> Posted;
}

impl Service for Reliable {
    fn choose(builder: QpBuilder) -> QpBuilder {
        builder
    }

    fn fetch<'a>(sink: &mut impl Sink<'a, Self>, it: &Placed, into: impl Scatter + 'a, from: RemoteSlice) -> Posted {
        match it.message.op {
            Op::FetchAdd => sink.put(Request::fetch_add(into, from, it.operand()).token(it.serial)),
            Op::CompareSwap => {
                sink.put(Request::compare_swap(into, from, it.expected(), it.operand()).token(it.serial))
            }
            _ => sink.put(Request::read(into, from).token(it.serial)),
        }
    }
}

impl Service for Unreliable {
    fn choose(builder: QpBuilder) -> QpBuilder<Self> {
        builder.unreliable()
    }

    fn fetch<'a>(_: &mut impl Sink<'a, Self>, it: &Placed, _: impl Scatter + 'a, _: RemoteSlice) -> Posted {
        unreachable!("no check asks UC for {it}")
    }
}

/// A message's local memory.
pub enum Data<'a> {
    Buf(Buf),
    Span(Span<'a, Shared>),
    Spans(Vec<Span<'a, Shared>>),
    Inline(&'a [u8]),
}

/// `region` is the whole of the far end's.
pub fn post<'a, T: Service>(sink: &mut impl Sink<'a, T>, it: &Placed, data: Data<'a>, region: RemoteSlice) -> Posted {
    let remote = region.slice(it.pieces[FAR].first().cloned().unwrap_or_default())?;
    match (data, it.message.fetches()) {
        (Data::Buf(buf), true) => T::fetch(sink, it, buf, remote),
        (Data::Span(span), true) => T::fetch(sink, it, span, remote),
        (Data::Spans(spans), true) => T::fetch(sink, it, spans, remote),
        (Data::Buf(buf), false) => deliver(sink, it, buf, remote),
        (Data::Span(span), false) => deliver(sink, it, span, remote),
        (Data::Spans(spans), false) => deliver(sink, it, spans, remote),
        (Data::Inline(bytes), _) => deliver(sink, it, bytes, remote),
    }
}

fn deliver<'a, T: Service>(
    sink: &mut impl Sink<'a, T>,
    it: &Placed,
    data: impl Gather + 'a,
    to: RemoteSlice,
) -> Posted {
    /// The types of a SEND and a WRITE share no trait.
    macro_rules! with_options {
        ($request:expr) => {{
            let request = $request.token(it.serial).signalled(it.message.signalled);
            let request = if it.message.solicited { request.solicited() } else { request };
            if let Some(value) = it.immediate() { request.immediate(value) } else { request }
        }};
    }
    if it.message.op == Op::Send {
        sink.put(with_options!(Request::send(data)))
    } else {
        sink.put(with_options!(Request::write(data, to)))
    }
}
