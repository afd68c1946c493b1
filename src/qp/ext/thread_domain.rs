//! Queue pairs that the provider does not lock.
//!
//! Those of one thread domain share a doorbell, so `&mut` on each is not enough. The domain and its queue pairs are
//! not `Send`, a queue pair is made only through the domain, and it never gives out its `Qp`. So all posting is done
//! by the thread that made the domain. What other threads can do, through a completion queue, an identifier or a
//! `&QpControl`, is to query, modify and destroy. On mlx5 that takes no lock which the thread domain has removed.

use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;

use crate::completion::Fields;
use crate::cq::Cq;
use crate::datapath::{Domain, ThreadDomainHandle};
use crate::error::{Result, error};
use crate::memory::Pd;
use crate::qp::builder::QpBuilder;
use crate::qp::control::QpControl;
use crate::qp::pair::Qp;
use crate::qp::posting::{receiving, sending};
use crate::request::{Reliable, Transport};
use crate::util::debug_as;

/// A doorbell for the queue pairs of one thread, which the provider then posts to without locking; from
/// [`Pd::thread_domain`], for [`QpBuilder::build_local`]. Run on the mlx5 provider over a model, and not on a card.
///
/// It stays on the thread that made it:
///
/// ```compile_fail,E0277
/// fn give_away(domain: rdma_verbs::ThreadDomain) {
///     std::thread::spawn(move || drop(domain));
/// }
/// ```
#[doc(alias("ibv_td", "ibv_dealloc_td"))]
pub struct ThreadDomain {
    handle: Arc<ThreadDomainHandle>,
    this_thread: PhantomData<*const ()>,
}

impl Pd {
    /// Makes a thread domain for queue pairs in this protection domain. Run on the mlx5 provider over a model, and not
    /// on a card.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) on all but mlx5 devices, since a queue pair is failed by
    /// whichever thread learns of the failure, which others are not known to allow;
    /// [`Exhausted`](crate::ErrorKind::Exhausted) if the device has no more doorbells.
    #[doc(alias("ibv_alloc_td", "ibv_alloc_parent_domain"))]
    pub fn thread_domain(&self) -> Result<ThreadDomain> {
        let context = self.context();
        if !context.quirks().thread_domains {
            let name = context.name();
            return Err(error!(
                Unsupported,
                "thread domains need an mlx5 device, and {name} is none (use QpBuilder::build)"
            ));
        }
        Ok(ThreadDomain { handle: Arc::new(ThreadDomainHandle::create(self)?), this_thread: PhantomData })
    }
}

debug_as!([] ThreadDomain, "ThreadDomain", |this| device: this.handle.pd().context().name());

impl<T: Transport> QpBuilder<T> {
    /// Creates a queue pair in a thread domain. Run on the mlx5 provider over a model, and not on a card.
    ///
    /// # Errors
    /// As [`build`](Self::build); [`InvalidInput`](crate::ErrorKind::InvalidInput) if the thread domain is of another
    /// protection domain.
    #[doc(alias = "ibv_create_qp_ex")]
    pub fn build_local<A: Fields, B: Fields>(
        &self,
        domain: &ThreadDomain,
        send_cq: &Cq<A>,
        recv_cq: &Cq<B>,
    ) -> Result<LocalQp<T>> {
        if domain.handle.pd().key() != self.pd.key() {
            return Err(error!(InvalidInput, "the thread domain is of another protection domain"));
        }
        let cqs = [send_cq.shared().clone(), recv_cq.shared().clone()];
        self.build_in(Domain::Thread(domain.handle.clone()), cqs).map(|qp| LocalQp { qp, this_thread: PhantomData })
    }
}

/// A [`Qp`] in a [`ThreadDomain`]; from [`QpBuilder::build_local`]. Its completion queues can be anywhere. Run on the
/// mlx5 provider over a model, and not on a card.
///
/// It cannot be split, and stays on the domain's thread:
///
/// ```compile_fail,E0277
/// fn give_away(mut qp: rdma_verbs::LocalQp) {
///     std::thread::spawn(move || qp.send(b"hello", 0));
/// }
/// ```
pub struct LocalQp<T: Transport = Reliable> {
    qp: Qp<T>,
    this_thread: PhantomData<*const ()>,
}

sending!(LocalQp, qp.send);
receiving!(LocalQp, qp.recv);

impl<T: Transport> LocalQp<T> {
    /// Resets the queue pair, as [`Qp::reset`] does.
    ///
    /// # Errors
    /// Those of [`Qp::reset`].
    #[doc(alias = "IBV_QPS_RESET")]
    pub fn reset(&mut self) -> Result<()> {
        self.qp.reset()
    }
}

impl<T: Transport> Deref for LocalQp<T> {
    type Target = QpControl<T>;

    fn deref(&self) -> &QpControl<T> {
        &self.qp
    }
}

debug_as!([T: Transport] LocalQp<T>, "LocalQp", |this| number: this.number(), transport: T::NAME);
