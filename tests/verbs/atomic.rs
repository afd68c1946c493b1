//! Compare-and-swap and fetch-and-add.

use std::sync::atomic::Ordering;

use rdma_verbs::*;

use crate::support::pair::*;

fn old_value(end: &mut End) -> u64 {
    u64::from_ne_bytes(bytes(&end.done()).try_into().unwrap())
}

#[test]
fn atomics_change_one_word_and_return_what_it_held() {
    const VALUE: u64 = 0x0102_0304_0506_0708;
    for device in devices_with(Features::ATOMICS) {
        let (mut client, server) = device.pair();
        let region = server.pd.alloc_shared(24, Access::REMOTE_ATOMIC).unwrap();
        let (at, into) = (region.remote().slice(8..).unwrap(), |end: &End| end.buf(&[9; 8]));
        for (request, old, new) in [
            (Request::compare_swap(into(&client), at, 0, VALUE), 0, VALUE),
            (Request::compare_swap(into(&client), at, 0, 5), VALUE, VALUE),
            (Request::fetch_add(into(&client), at, 0x100), VALUE, VALUE + 0x100),
            (Request::fetch_add(into(&client), at, u64::MAX), VALUE + 0x100, VALUE + 0xff),
        ] {
            client.qp.post(request).unwrap();
            assert_eq!(old_value(&mut client), old);
            assert!(region.words().iter().map(|word| word.load(Ordering::Relaxed)).eq([0, new, 0]));
        }
    }
}

#[test]
fn additions_from_several_threads_are_each_counted_once() {
    for device in devices_with(Features::ATOMICS) {
        let server = node(&device.open(), |qp| qp);
        let counter = server.pd.alloc_shared(8, Access::REMOTE_ATOMIC).unwrap();
        let add = || {
            let (mut client, qp) =
                (node(&device.open(), |qp| qp), server.pd.qp().build(&server.cq, &server.cq).unwrap());
            by_hand(&client.qp, &qp);
            let old = client.sink(8);
            [(); 50].map(|()| {
                client.qp.post(Request::fetch_add(old.span(..).unwrap(), counter.remote(), 1)).unwrap();
                assert_eq!(client.done().op(), Op::FetchAdd);
                old.words()[0].load(Ordering::Relaxed)
            })
        };
        let mut seen =
            std::thread::scope(|scope| [(); 3].map(|()| scope.spawn(add)).map(|thread| thread.join().unwrap()))
                .concat();
        seen.sort();
        assert!(seen.into_iter().eq(0..150));
    }
}

#[test]
fn an_atomic_needs_eight_aligned_bytes_and_the_right() {
    for device in devices_with(Features::ATOMICS) {
        let (mut client, server) = device.pair();
        let region = server.shared(&[0; 16], Access::REMOTE_READ | Access::REMOTE_WRITE);
        let mut add = |len, from| {
            client.qp.post(Request::fetch_add(client.buf(&vec![0; len]), region.remote().slice(from..).unwrap(), 1))
        };
        fails(add(4, 0), ErrorKind::InvalidInput, &["exactly 8 bytes", "given 4"]);
        fails(add(8, 4), ErrorKind::InvalidInput, &["multiple of 8"]);
        fails(add(8, 16), ErrorKind::OutOfBounds, &["only 0"]);
        add(8, 0).unwrap();
        fails(client.next().status(), ErrorKind::RemoteAccess, &["fetch-and-add"]);
        assert_eq!(contents(&region), [0; 16]);
    }
}
