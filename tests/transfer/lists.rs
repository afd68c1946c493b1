//! Lists of READs and WRITEs of pages on the verbs layer.

use rdma_verbs::pool::*;
use rdma_verbs::*;

use crate::support::model;
use crate::support::pair::*;
use crate::support::{devices, on_model};

const SIZE: usize = 64;
const PAGES: usize = 12;

/// Every other page of a new pool that any device can READ into, and so one run for each.
fn scattered(end: &End) -> (Pool<Shared>, InFlight) {
    let pool = PoolBuilder::new([&end.pd], SIZE).access(Access::REMOTE_WRITE).alloc_shared(2 * PAGES).unwrap();
    let pages = pool.take_at((0..PAGES).map(|n| 2 * n)).unwrap().into_flight();
    (pool, pages)
}

/// Whole pages, which lie in reverse order on the other side.
fn reversed(count: usize) -> Vec<PagePart> {
    let part =
        |n: usize| PagePart { local: 2 * n * SIZE, remote: (count - 1 - n) * SIZE, run: n as u32, len: SIZE as u32 };
    (0..count).map(part).collect()
}

fn all_rights() -> Access {
    Access::REMOTE_READ | Access::REMOTE_WRITE
}

#[test]
fn lists_of_every_length_go_round_the_queue_among_other_requests() {
    for device in devices() {
        let (mut near, far) = device.pair_with(|qp| qp.send_depth(16));
        let ((_pool, pages), copy) = (scattered(&near), far.shared(&[0; PAGES * SIZE], all_rights()));
        let (attached, fence) = (near.qp.attach_pages(&pages).unwrap(), near.sink(1));
        for count in (1..=PAGES).chain(1..=PAGES) {
            let (bytes, parts) = (pattern(count * SIZE, count as u8), reversed(count));
            let source = far.shared(&bytes, all_rights());
            near.qp.read_pages(&attached, &parts, source.remote(), 1).unwrap();
            let read = ended(&mut near.cq, count as u32);
            assert!(read.iter().all(|done| (done.op(), done.token(), done.code()) == (Op::Read, 1, Status::SUCCESS)));
            assert_eq!(read.len(), if device.has(Features::READ_INTO_BUF) { 1 } else { count });

            // The list's completion also stands for this request, and has its buffer.
            near.qp.post(Request::write(near.buf(b"x"), copy.remote()).signalled(false)).unwrap();
            near.qp.write_pages(&attached, &parts, copy.remote(), 2).unwrap();
            let written = ended(&mut near.cq, count as u32 + 1);
            assert!(written.iter().all(|done| done.code() == Status::SUCCESS));
            assert_eq!(written.iter().map(|done| done.bufs().iter().count()).sum::<usize>(), 1);
            near.qp.read(fence.span(..).unwrap(), copy.remote(), 3).unwrap();
            near.succeeds();
            assert_eq!(contents(&copy)[..bytes.len()], bytes);
        }
    }
}

#[test]
fn a_wrong_part_is_refused_after_those_before_it() {
    for device in devices() {
        let (mut near, far) = device.pair();
        let ((_pool, pages), remote) = (scattered(&near), far.shared(&pattern(3 * SIZE, 1), all_rights()));
        let (attached, good) = (near.qp.attach_pages(&pages).unwrap(), reversed(3));
        for wrong in [
            PagePart { run: 1, ..good[2] },
            PagePart { run: PAGES as u32, ..good[2] },
            PagePart { len: SIZE as u32 + 1, ..good[2] },
            PagePart { local: good[2].local - 1, ..good[2] },
            PagePart { local: usize::MAX, ..good[2] },
            PagePart { remote: 2 * SIZE + 1, ..good[2] },
            PagePart { remote: usize::MAX, ..good[2] },
        ] {
            let parts = [good[0], good[1], wrong];
            fails(near.qp.read_pages(&attached, &parts, remote.remote(), 0), ErrorKind::OutOfBounds, &[]);
            fails(near.qp.write_pages(&attached, &parts[2..], remote.remote(), 0), ErrorKind::OutOfBounds, &[]);
            assert!(ended(&mut near.cq, 2).iter().all(|done| done.code() == Status::SUCCESS));
        }
        near.qp.read_pages(&attached, &[], remote.remote(), 0).unwrap();
        near.qp.write_pages(&attached, &[good[0], PagePart { len: 0, ..good[1] }], remote.remote(), 0).unwrap();
        assert!(ended(&mut near.cq, 2).iter().all(|done| done.code() == Status::SUCCESS));

        let elsewhere =
            near.pd.qp().send_depth(1).recv_depth(1).build(&near.cq, &near.cq).unwrap().attach_pages(&pages).unwrap();
        fails(near.qp.read_pages(&elsewhere, &good, remote.remote(), 0), ErrorKind::InvalidInput, &[]);
        let constant = PoolBuilder::new([&near.pd], SIZE).register_read_only([0; SIZE]).unwrap();
        let constant = near.qp.attach_pages(&constant.take(1).unwrap().into_flight()).unwrap();
        fails(near.qp.read_pages(&constant, &reversed(1), remote.remote(), 0), ErrorKind::InvalidInput, &["read-only"]);
        assert_eq!(contents(&remote), pattern(3 * SIZE, 1));
    }
}

#[test]
fn a_list_takes_a_place_in_the_queue_for_each_part() {
    for device in devices() {
        let (mut near, far) = device.pair_with(|qp| qp.send_depth(16));
        let ((_pool, pages), remote) = (scattered(&near), far.shared(&[0; PAGES * SIZE], all_rights()));
        let (attached, parts) = (near.qp.attach_pages(&pages).unwrap(), reversed(PAGES));
        near.qp.read_pages(&attached, &parts, remote.remote(), 0).unwrap();
        fails(near.qp.read_pages(&attached, &parts, remote.remote(), 0), ErrorKind::QueueFull, &[]);
        assert!(ended(&mut near.cq, 16).iter().all(|done| done.code() == Status::SUCCESS));
        near.qp.fail();
        fails(near.qp.read_pages(&attached, &parts, remote.remote(), 0), ErrorKind::QpFailed, &[]);
    }
}

#[test]
fn the_failure_of_any_part_comes_with_the_lists_completion() {
    for device in devices_with(Features::READ_INTO_BUF) {
        let (mut near, far) = device.pair();
        let ((_pool, pages), remote) = (scattered(&near), far.shared(&[0; SIZE], all_rights()).clone());
        let too_long = RemoteSlice::new(remote.remote().addr(), 1 << 20, remote.remote().rkey()).unwrap();
        let mut parts = reversed(3);
        parts.iter_mut().zip([0, 1 << 19, 0]).for_each(|(part, at)| part.remote = at);
        near.qp.read_pages(&near.qp.attach_pages(&pages).unwrap(), &parts, too_long, 7).unwrap();
        let done = near.next();
        assert_eq!((done.token(), done.requests()), (7, 3));
        fails(done.status(), ErrorKind::RemoteAccess, &["READ"]);
        fails(near.qp.failure().map_or(Ok(()), Err), ErrorKind::RemoteAccess, &["READ"]);
    }
}

#[test]
fn pages_stay_in_flight_until_the_last_read_of_their_list_has_ended() {
    if !on_model() {
        return;
    }
    model::alone(|| {
        let (mut near, far) = devices()[0].pair();
        let ((_pool, pages), remote) = (scattered(&near), far.shared(&pattern(3 * SIZE, 1), all_rights()));
        model::order("hold mlx5_0 all");
        near.qp.read_pages(&near.qp.attach_pages(&pages).unwrap(), &reversed(3), remote.remote(), 0).unwrap();
        let pages = fails(pages.into_pages::<Shared>(), ErrorKind::Busy, &[]).value;
        near.qp.fail();
        assert_eq!(near.next().requests(), 3);
        near.qp.destroy().unwrap();
        model::order("release mlx5_0 all");
        for page in pages.into_pages::<Shared>().unwrap().iter() {
            let mut found = [1; SIZE];
            page.read_at(0, &mut found).unwrap();
            assert_eq!(found, [0; SIZE]);
        }
    });
}
