//! What mlx5's provider does with a request that is too long for it.

use std::ffi::c_void;
use std::sync::OnceLock;

use rdma_verbs::*;

use crate::support::pair::*;
use crate::support::path::OnPath;
use crate::support::{devices, model};

#[test]
fn a_short_message_that_is_too_long_reaches_no_earlier_receive() {
    model::alone(|| {
        model::order("set mlx5_0 scatter unchecked");
        for (shared, segments) in [(false, 1), (false, 2), (false, 3), (true, 1), (true, 3)] {
            let mut client = node(&devices()[0].open(), |qp| qp);
            let (pd, mut cq) = (client.pd.clone(), client.pd.context().test_cq(64).build().unwrap());
            let mut srq = shared.then(|| pd.srq(1).max_sge(segments).build().unwrap());
            let builder = pd.qp().recv_depth(1).max_recv_sge(segments);
            let mut server = srq.iter().fold(builder, QpBuilder::srq).build(&cq, &cq).unwrap();
            by_hand(&client.qp, &server);
            let mut offer = |bufs: Vec<Buf>| match &mut srq {
                Some(srq) => srq.recv(bufs, 0).unwrap(),
                None => server.recv(bufs, 0).unwrap(),
            };
            // These leave their segments in every place of the queue.
            let mut held = Vec::new();
            for _ in 0..16 {
                offer((0..segments).map(|_| buf(&pd, b"....")).collect());
                client.qp.send(&vec![7; 4 * segments as usize][..], 0).unwrap();
                client.succeeds();
                held.extend(next(&mut cq).into_bufs());
            }
            offer(if segments == 2 { Vec::new() } else { vec![buf(&pd, b"....")] });
            client.qp.send(if segments == 2 { &b"long"[..] } else { b"much too long" }, 0).unwrap();
            fails(next(&mut cq).status(), ErrorKind::RequestFailed, &["longer than the receive"]);
            assert!(held.iter().all(|buf| **buf == [7; 4]), "{shared} {segments}");
        }
    });
}

#[test]
fn the_deepest_send_queue_gives_up_inline_data_and_no_more() {
    let pd = devices()[0].open().alloc_pd().unwrap();
    let cq = pd.context().test_cq(20_000).build().unwrap();
    let inline = [6553, 8192].map(|depth| pd.qp().send_depth(depth).build(&cq, &cq).unwrap().max_inline());
    assert_eq!(inline, [64, 60]);
    let explicit = pd.qp().send_depth(8192).max_inline(64).build(&cq, &cq);
    fails(explicit, ErrorKind::InlineTooLarge, &["cannot be 64", "allows 60 with a send_depth of 8192"]);
}

type SetSge = unsafe extern "C" fn(*mut sys::ibv_qp_ex, u32, u64, u32);
type SetInline = unsafe extern "C" fn(*mut sys::ibv_qp_ex, *mut c_void, usize);

/// Has the provider find more inline data in each request than it takes, so that it rolls the post back.
fn spoil_posts(qp: &Qp) {
    static SET_INLINE: OnceLock<SetInline> = OnceLock::new();
    unsafe extern "C" fn too_much(ex: *mut sys::ibv_qp_ex, _: u32, _: u64, _: u32) {
        // SAFETY: the provider looks at the length first.
        unsafe { SET_INLINE.get().unwrap()(ex, std::ptr::null_mut(), 1 << 20) }
    }
    // SAFETY: the queue pair is alive and has `ibv_wr_*`, and nobody is posting.
    unsafe {
        let ex = sys::ibv_qp_to_qp_ex(qp.as_raw());
        SET_INLINE.get_or_init(|| (*ex).wr_set_inline_data.unwrap());
        (*ex).wr_set_sge = Some(too_much as SetSge);
    }
}

#[test]
fn requests_that_the_provider_rolls_back_return_their_buffers() {
    let (mut client, mut server) = devices()[0].pair();
    spoil_posts(&client.qp);
    if client.cq.is_direct() {
        server.qp.recv(server.buf(&[0; 8]), 0).unwrap();
        client.qp.send(client.buf(b"one"), 0).unwrap();
        return assert_eq!(bytes(&server.done()), b"one", "the direct path never calls the provider");
    }
    let refused = fails(client.qp.send(client.buf(b"one"), 0), ErrorKind::Exhausted, &["ibv_wr_complete"]);
    assert_eq!((refused.value.count(), client.qp.in_flight()), (1, 0));

    let requests = [b"a", b"b"].map(|bytes| Request::send(client.buf(bytes)));
    client.qp.batch(|batch| requests.into_iter().try_for_each(|request| batch.push(request))).unwrap();
    let back = ended(&mut client.cq, 2);
    fails(back[0].status(), ErrorKind::QpFailed, &["the provider had failed a post"]);
    assert_eq!(back.iter().flat_map(bytes).collect::<Vec<_>>(), b"ab");
}

#[test]
fn a_list_that_the_provider_rolls_back_leaves_nothing_in_flight() {
    let (mut client, server) = devices()[0].pair();
    if client.cq.is_direct() {
        return;
    }
    let (remote, pool) = (server.shared(&[0; 8], Access::REMOTE_WRITE), pool::PoolBuilder::new([&client.pd], 8));
    let pages = pool.alloc(1).unwrap().take(1).unwrap().into_flight();
    let (attached, parts) =
        (client.qp.attach_pages(&pages).unwrap(), [PagePart { local: 0, remote: 0, run: 0, len: 8 }; 3]);
    client.qp.post(Request::write(client.buf(b"one"), remote.remote()).signalled(false)).unwrap();
    spoil_posts(&client.qp);
    fails(client.qp.write_pages(&attached, &parts, remote.remote(), 0), ErrorKind::Exhausted, &["ibv_wr_complete"]);
    assert_eq!(client.qp.in_flight(), 1);
    drop(attached);
    assert_eq!(pages.into_pages::<Buf>().unwrap().len(), 1);

    // Inline data is not spoilt. This completion must still stand for the request before the list.
    client.qp.post(Request::write(&b"two"[..], remote.remote())).unwrap();
    let done = client.next();
    assert_eq!((done.code(), done.requests(), bytes(&done)), (Status::SUCCESS, 2, b"one".to_vec()));
}
