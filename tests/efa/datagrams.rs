//! UD works on EFA with the code that it takes elsewhere.

use rdma_verbs::*;

use crate::open;
use crate::support::model::on_efa;
use crate::support::pair::{bytes, fails, node, pattern};

/// Receives complete in any order, and each is posted again at once.
#[test]
fn datagrams_arrive_through_a_queue_that_is_kept_full() {
    on_efa(|| {
        let [mut a, mut b] = [0, 1].map(|number| node(&open(number), |builder| builder.datagram()));
        let ah = a.pd.create_ah(&a.qp.path_to(&b.qp.endpoint().unwrap()).unwrap()).unwrap();
        let to = a.qp.destination(&ah, b.qp.number(), b.qp.qkey()).unwrap();
        fails(a.qp.destination(&ah, 0x1_0000, 1), ErrorKind::InvalidInput, &["65535"]);
        while b.qp.recv(b.buf(&[0; 4096]), 0).is_ok() {}
        let message = |n: u32| pattern(4096 - n as usize, n as u8);
        for round in 0..30 {
            for n in 10 * round..10 * round + 10 {
                a.qp.post(Request::send_to(a.buf(&message(n)), &to).immediate(n).signalled(false)).unwrap();
            }
            for _ in 0..10 {
                a.succeeds();
                let done = b.done();
                assert!(bytes(&done) == message(done.immediate().unwrap()));
                assert_eq!((done.source().unwrap().qp_num, done.grh()), (a.qp.number(), None));
                fails(b.qp.path_back(&done), ErrorKind::Unsupported, &["efa_1", "Endpoint"]);
                b.qp.recv(done.into_bufs(), 0).unwrap();
            }
        }
    });
}
