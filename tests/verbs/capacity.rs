//! A queue pair has what it says it has, and a default is never why it cannot be built.

use rdma_verbs::*;

use crate::support::devices;
use crate::support::pair::*;
use crate::support::path::OnPath;

#[test]
fn an_absurd_inline_size_is_refused_with_the_real_limit() {
    for device in devices() {
        let end = node(&device.open(), |qp| qp);
        let most = format!("allows {} ", end.pd.max_inline().unwrap());
        for bytes in [4096, 1 << 31, u32::MAX as usize - 3, usize::MAX] {
            let built = end.pd.qp().max_inline(bytes).build(&end.cq, &end.cq);
            fails(built, ErrorKind::InlineTooLarge, &["QpBuilder::max_inline", &most]);
        }
    }
}

#[test]
fn a_deep_send_queue_takes_less_inline_or_names_its_limit() {
    for device in devices() {
        let mut peer = node(&device.open(), |qp| qp);
        let depth = peer.pd.context().capabilities().max_qp_depth.min(16_384);
        let mut cq = peer.pd.context().test_cq(depth + 16).build().unwrap();
        let build = |depth: u32| peer.pd.qp().send_depth(depth).build(&cq, &cq);
        // The device's own limit is for the smallest requests.
        let mut qp = build(depth).unwrap_or_else(|error| {
            let text = fails(Err::<(), _>(error), ErrorKind::InvalidInput, &["send_depth", "allows"]).to_string();
            let most: u32 = text.split("allows ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
            assert!(build(most + 1).is_err() && most >= 8192, "{text}");
            build(most).unwrap()
        });
        let (_ids, message) = (device.link(&qp, &peer.qp), pattern(qp.max_inline(), 1));
        assert!(!message.is_empty());
        peer.qp.recv(peer.buf(&[0; 64]), 0).unwrap();
        qp.send(&message[..], 0).unwrap();
        next(&mut cq).status().unwrap();
        assert_eq!(bytes(&peer.done()), message);
    }
}
