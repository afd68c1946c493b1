//! Handles to and from the `rdma-sys` crate.

use std::ptr::null_mut;

use rdma_verbs::rdma_sys::{AsRdmaSys, to_sys};
use rdma_verbs::{CmId, Ownership, Pd};

use crate::support::devices;
use crate::support::pair::{PATIENCE, buf};

#[test]
fn rdma_sys_sees_the_same_objects() {
    for device in devices() {
        let (end, _peer) = device.pair();
        let mr = end.pd.alloc(100).unwrap();
        // SAFETY: the handles are alive.
        let (qp, region, id) = unsafe { (&*end.qp.as_rdma_sys(), &*mr.as_rdma_sys(), &*end.id.as_rdma_sys()) };
        assert_eq!((qp.qp_num, qp.pd, qp.send_cq), (end.qp.number(), end.pd.as_rdma_sys(), end.cq.as_rdma_sys()));
        assert_eq!((region.addr.cast_const().cast(), region.length), (mr.as_ptr(), 100));
        assert_eq!((id.verbs, id.channel), (end.pd.context().as_rdma_sys(), end.id.channel().as_rdma_sys()));
        assert_eq!(id.port_num, end.id.port());
    }
}

#[test]
fn a_domain_from_rdma_sys_carries_a_message() {
    for device in devices() {
        let listener = CmId::listening(device.fresh_address()).unwrap();
        let id = CmId::resolved(listener.local_addr().unwrap(), PATIENCE).unwrap();
        let context = id.context().unwrap();
        // SAFETY: the context is alive, and its new domain is handed over.
        let pd = unsafe {
            let raw = rdma_sys::ibv_alloc_pd(context.as_rdma_sys());
            Pd::from_raw(&context, to_sys(raw).unwrap(), Ownership::Owned)
        };
        let cq = context.cq(32).build().unwrap();
        let mut qp = pd.qp().build(&cq, &cq).unwrap();
        let mut peer = crate::mixed::accept_while(&listener, || drop(id.connect(&qp, &[], PATIENCE).unwrap()));
        peer.qp.recv(peer.buf(&[0; 16]), 0).unwrap();
        qp.send(buf(&pd, b"hello"), 0).unwrap();
        assert_eq!(&*peer.done().into_bufs().next().unwrap(), b"hello");
    }
    assert!(to_sys(null_mut::<rdma_sys::ibv_pd>()).is_none());
}
