//! The features that a device may have or lack.

bitflags::bitflags! {
    /// The features that a device may have or lack. Test for them with [`Capabilities::has`](crate::Capabilities::has).
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Features: u64 {
        /// Compare-and-swap and fetch-and-add.
        const ATOMICS = 1 << 0;
        /// SEND and WRITE with an immediate value.
        const IMMEDIATES = 1 << 1;
        /// Memory windows of type 1.
        const WINDOWS_TYPE_1 = 1 << 2;
        /// Memory windows of type 2, and invalidating them locally.
        const WINDOWS_TYPE_2 = 1 << 3;
        /// SEND with invalidate.
        const SEND_WITH_INVALIDATE = 1 << 4;
        /// Completion timestamps.
        const TIMESTAMPS = 1 << 5;
        /// The destination of a READ can be a [`Buf`](crate::Buf). Without this feature, as on iWARP, it must be
        /// writable by peers: a [`Shared`](crate::Shared) with `Access::REMOTE_WRITE`.
        const READ_INTO_BUF = 1 << 6;
        /// Queue pairs can be connected by exchanging an [`Endpoint`](crate::Endpoint), without rdma_cm.
        const CONNECT_BY_HAND = 1 << 7;
        /// Unreliable connected (UC) and datagram (UD) queue pairs. Some cards with this feature lack UC.
        #[doc(alias = "ibv_is_qpt_supported")]
        const UNRELIABLE = 1 << 8;
        /// Multicast groups.
        const MULTICAST = 1 << 9;
        /// Shared receive queues.
        const SRQ = 1 << 10;
        /// Resizing shared receive queues.
        const SRQ_RESIZE = 1 << 11;
        /// Extended reliable connections.
        const XRC = 1 << 12;
        /// On-demand paging.
        const ON_DEMAND_PAGING = 1 << 13;
        /// Memory on the device itself: [`DeviceMemory`](crate::DeviceMemory).
        const DEVICE_MEMORY = 1 << 14;
        /// Raw packet queue pairs, and flow steering.
        const FLOW_STEERING = 1 << 15;
        /// Moderation of completion events.
        const CQ_MODERATION = 1 << 16;
        /// The accepting side may send before the connecting side has.
        const ACCEPTOR_SENDS_FIRST = 1 << 17;
        /// On-demand paging of the whole address space.
        const IMPLICIT_PAGING = 1 << 18;
        /// Limiting the rate at which a queue pair sends.
        const RATE_LIMIT = 1 << 19;
        /// A READ or an atomic that reports success has all of its bytes. rxe lacks this when packets are lost,
        /// repeated or reordered. [`Connection`](crate::Connection) takes these precautions by itself:
        ///
        /// - rxe can report success for a part of a READ, and fail the queue pair just afterwards. Trust a READ of
        ///   more than one packet once a later work request has succeeded too.
        /// - It can report success for an atomic that follows a SEND or a WRITE, and not store the old value. Fill
        ///   the atomic's buffer with random bytes first, and distrust a result that equals them.
        const TRUE_READ_STATUS = 1 << 20;
        /// The device moves data by itself. rxe and siw use kernel threads instead, and a busy polling loop
        /// starves those unless it calls [`yield_now`](std::thread::yield_now) now and then.
        const OFFLOAD = 1 << 21;
        /// Reliable connected (RC) queue pairs, and rdma_cm. AWS's EFA has neither.
        const RELIABLE = 1 << 22;
        /// EFA's scalable reliable datagrams (SRD): [`Scalable`](crate::Scalable) queue pairs, with SEND.
        #[doc(alias("SRD", "efadv_query_device"))]
        const SCALABLE = 1 << 23;
        /// READ on SRD, which some instance types lack.
        const SCALABLE_READ = 1 << 24;
        /// WRITE on SRD, which some instance types lack. It also needs rdma-core 46 or later.
        const SCALABLE_WRITE = 1 << 25;
    }
}
