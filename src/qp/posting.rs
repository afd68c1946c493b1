//! The methods that post work requests, written once for every type that has them.

/// Gives `$type` the methods of a send queue. The fields `$path` lead to its `SendQueue`.
macro_rules! sending {
    ($type:ident $(, $($path:ident).+)?) => {
        const _: () = {
            use $crate::error::{Refused, Result};
            use $crate::memory::{Access, Buf, Mw, RemoteSlice};
            use $crate::datapath::Batch;
            use $crate::qp::loan::Loan;
            use $crate::request::{Carries, Connected, Destination, Gather, PostError, Request, Scatter, op};

            impl<T: Transport> $type<T> {
                /// Posts a SEND of `data`, which lands in the peer's next receive. `token` comes back in the
                /// completion.
                ///
                /// # Errors
                /// Those of [`post`](Self::post).
                #[inline(always)]
                #[doc(alias("ibv_post_send", "rdma_post_send", "rdma_post_sendv"))]
                pub fn send(&mut self, data: impl Gather, token: u64) -> Result<(), PostError>
                where
                    T: Carries<op::Send>,
                {
                    self.post(Request::send(data).token(token))
                }

                /// Posts a SEND of one datagram.
                ///
                /// # Errors
                /// Those of [`post`](Self::post).
                #[inline(always)]
                #[doc(alias = "rdma_post_ud_send")]
                pub fn send_to<'a>(&mut self, data: impl Gather, to: &'a Destination, token: u64) -> Result<(), PostError>
                where
                    T: Carries<op::SendTo<'a>>,
                {
                    self.post(Request::send_to(data, to).token(token))
                }

                /// Posts an RDMA WRITE, which copies `data` to the start of `to` in the peer's memory.
                ///
                /// # Errors
                /// Those of [`post`](Self::post).
                #[inline(always)]
                #[doc(alias("rdma_post_write", "rdma_post_writev"))]
                pub fn write(&mut self, data: impl Gather, to: RemoteSlice, token: u64) -> Result<(), PostError>
                where
                    T: Carries<op::Write>,
                {
                    self.post(Request::write(data, to).token(token))
                }

                /// Posts an RDMA READ, which fills `into` from the start of `from`. See [`Request::read`].
                ///
                /// # Errors
                /// Those of [`post`](Self::post).
                #[inline(always)]
                #[doc(alias("rdma_post_read", "rdma_post_readv"))]
                pub fn read(&mut self, into: impl Scatter, from: RemoteSlice, token: u64) -> Result<(), PostError>
                where
                    T: Carries<op::Read>,
                {
                    self.post(Request::read(into, from).token(token))
                }

                /// Posts a work request with its options. After `Ok`, its buffers come back in exactly one completion.
                ///
                /// # Errors
                /// The error has the request's buffers. Only the first of these kinds is worth a retry:
                ///
                /// | Kind | Cause |
                /// |---|---|
                /// | [`QueueFull`](crate::ErrorKind::QueueFull) | Poll for completions first. |
                /// | [`NotConnected`](crate::ErrorKind::NotConnected) | The queue pair is not ready to send yet. |
                /// | [`QpFailed`](crate::ErrorKind::QpFailed) | The queue pair has failed. The text says why. |
                /// | [`TooManySegments`](crate::ErrorKind::TooManySegments) | The data has more parts than the queue takes. |
                /// | [`InlineTooLarge`](crate::ErrorKind::InlineTooLarge) | A `&[u8]` is longer than the inline limit. |
                /// | [`MessageTooLarge`](crate::ErrorKind::MessageTooLarge) | The data is longer than the device or MTU allows. |
                /// | [`OutOfBounds`](crate::ErrorKind::OutOfBounds) | The data is longer than the remote slice. |
                /// | [`Unsupported`](crate::ErrorKind::Unsupported) | The device lacks the operation or option. |
                /// | [`InvalidInput`](crate::ErrorKind::InvalidInput) | The memory is of another protection domain or queue. |
                #[inline(always)]
                #[doc(alias("ibv_post_send", "ibv_wr_set_sge", "ibv_wr_set_sge_list"))]
                #[doc(alias("ibv_wr_set_inline_data", "ibv_wr_set_inline_data_list"))]
                pub fn post<O, S: Gather>(&mut self, request: Request<O, S>) -> Result<(), PostError>
                where
                    T: Carries<O>,
                {
                    self$($(.$path)+)?.sender.post::<T, S>(request.header.routed::<T, O>(&request.op), request.data)
                }

                /// Posts all the work requests that `fill` pushes with one doorbell. On most devices the doorbell is
                /// the largest cost of a post.
                ///
                /// Whatever was pushed is posted, even if `fill` then fails or panics. In that case the crate signals
                /// the last request, so that all the buffers come back.
                ///
                /// ```no_run
                /// # use rdma_verbs::*;
                /// # fn demo(qp: &mut Qp, blocks: Vec<Buf>, remote: RemoteSlice) -> Result<()> {
                /// let count = blocks.len();
                /// qp.batch(|batch| {
                ///     for (n, block) in blocks.into_iter().enumerate() {
                ///         batch.push(Request::write(block, remote.slice(n * 4096..)?).signalled(n + 1 == count))?;
                ///     }
                ///     Ok(())
                /// })?;
                /// # Ok(()) }
                /// ```
                ///
                /// # Errors
                /// The error of `fill`. If the provider refuses a request that the crate has accepted, the queue pair
                /// fails, and the buffers come back in completions.
                #[inline(always)]
                #[doc(alias("ibv_wr_start", "ibv_wr_complete", "ibv_post_send"))]
                pub fn batch<'data, R>(
                    &mut self,
                    fill: impl FnOnce(&mut Batch<'_, 'data, T>) -> Result<R, PostError>,
                ) -> Result<R, PostError> {
                    self$($(.$path)+)?.sender.batch(fill)
                }

                /// How many of the send queue's work requests have been posted, and not yet returned by a completion.
                ///
                /// This scans the whole queue. On a fast path, add up
                /// [`Completion::requests`](crate::Completion::requests) instead.
                pub fn in_flight(&self) -> u32 {
                    self$($(.$path)+)?.sender.ledger().in_flight()
                }
            }

            impl<T: Connected> $type<T> {
                /// Binds `window` to the bytes of `buf`, so that the peer can use those, and no others, as `access`
                /// says. The work request completes as [`Op::Lend`](crate::Op::Lend).
                ///
                /// On rxe, a window's rkey reaches its whole region, and a packet can land just after the window has
                /// closed. So on rxe the crate registers the buffer once more for the time of the loan. That takes two
                /// system calls, and counts against the locked-memory limit.
                ///
                /// # Errors
                /// The error has the window and the buffer. Its kinds are those of [`post`](Self::post);
                /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for an empty buffer; and on rxe,
                /// [`LockedMemory`](crate::ErrorKind::LockedMemory).
                #[doc(alias("ibv_bind_mw", "ibv_wr_bind_mw", "ibv_inc_rkey", "IBV_WR_BIND_MW"))]
                pub fn lend(&mut self, window: Mw, buf: Buf, access: Access, token: u64) -> Result<Loan, Refused<(Mw, Buf)>> {

                    let qp = (&mut self$($(.$path)+)?.sender, &**self$($(.$path)+)?.control.shared());
                    Loan::new(qp, (window, buf), access, token)
                }

                /// Closes a loan's window without a system call, once earlier READs have finished. The work request
                /// completes as [`Op::Recall`](crate::Op::Recall), after which you can [reclaim](Loan::reclaim) the
                /// loan.
                ///
                /// If the peer may [invalidate](Request::invalidate) the window, skip this and just reclaim the loan.
                /// rxe's kernel driver does not check that a window is open before it closes it.
                ///
                /// # Errors
                /// Those of [`post`](Self::post); [`InvalidInput`](crate::ErrorKind::InvalidInput) for a loan that is
                /// of another queue pair, has been recalled, or is known to be closed.
                #[doc(alias("ibv_wr_local_inv", "IBV_WR_LOCAL_INV"))]
                pub fn recall(&mut self, loan: &Loan, token: u64) -> Result<()> {
                    self$($(.$path)+)?.sender.invalidate(&loan.0, token)
                }
            }
        };
    };
}
pub(super) use sending;

/// Gives `$type` the method of a receive queue. The fields `$path` lead to its `RecvQueue`.
macro_rules! receiving {
    ($type:ident $(, $($path:ident).+)?) => {
        impl<T: Transport> $type<T> {
            /// Posts a receive, which offers `into` for the peer's next message. A buffer offers its whole capacity.
            /// You can post receives before the queue pair is connected.
            ///
            /// After `Ok`, the buffers come back in exactly one completion, together with `token`.
            ///
            /// A message that finds no receive is retried on InfiniBand and RoCE, but ends an iWARP connection. A
            /// message that is too long for its receive ends any connection.
            ///
            /// # Errors
            /// The error has the buffers. Only [`QueueFull`](crate::ErrorKind::QueueFull) is worth a retry. The others
            /// are [`QpFailed`](crate::ErrorKind::QpFailed); [`TooManySegments`](crate::ErrorKind::TooManySegments);
            /// [`MessageTooLarge`](crate::ErrorKind::MessageTooLarge) for 2 GiB or more; and
            /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for memory of another protection domain or queue, or if
            /// the queue pair uses a shared receive queue.
            #[inline(always)]
            #[doc(alias("ibv_post_recv", "ibv_recv_wr", "rdma_post_recv", "rdma_post_recvv"))]
            pub fn recv(&mut self, into: impl $crate::request::Scatter, token: u64) -> Result<(), $crate::request::PostError> {
                self$($(.$path)+)?.receiver.post::<T>(into, token)
            }
        }
    };
}
pub(super) use receiving;
