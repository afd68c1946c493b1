//! Extended completion queues, the card's clock, moderation, and counters that wrap.

use std::time::{Duration, Instant, SystemTime};

use rdma_verbs::*;

use crate::support::pair::*;
use crate::support::path::OnPath;
use crate::support::{TestDevice, devices};
use crate::{across, stays_quiet};

/// A queue pair that is connected to itself.
fn looped<F: Fields>(device: &TestDevice) -> (Qp, Cq<F>, Pd) {
    let pd = device.open().alloc_pd().unwrap();
    let cq = pd.context().test_cq(256).build_extended().unwrap();
    let qp = pd.qp().send_depth(100).recv_depth(100).build(&cq, &cq).unwrap();
    qp.connect(&qp.endpoint().unwrap()).unwrap();
    (qp, cq, pd)
}

#[test]
fn timestamps_subtract_at_the_cards_clock_rate() {
    const PAUSE: Duration = Duration::from_millis(30);
    for device in devices() {
        let (mut qp, mut cq, pd) = looped::<Timestamp>(&device);
        let (target, start) = (pd.alloc_shared(2, Access::REMOTE_WRITE).unwrap(), Instant::now());
        let [first, second] = [b"ab", b"cd"].map(|bytes| {
            std::thread::sleep(PAUSE);
            qp.write(bytes, target.remote(), 0).unwrap();
            let time = *next(&mut cq).fields().unwrap();
            assert_eq!((&contents(&target)[..], time.kilohertz()), (&bytes[..], 156_250));
            time
        });
        let (between, since) = (second - first, pd.context().now().unwrap() - second);
        assert!(between >= PAUSE && between + since <= start.elapsed() - PAUSE, "{between:?} and {since:?}");
    }
}

#[test]
fn each_receive_has_its_own_wall_clock_in_batches_of_any_length() {
    for device in devices() {
        let (mut qp, mut cq, pd) = looped::<WallClock>(&device);
        let before = SystemTime::now() - Duration::from_secs(1);
        for n in 0..90 {
            qp.recv(buf(&pd, &[0; 90]), n.into()).unwrap();
            qp.post(Request::send(buf(&pd, &pattern(n.into(), n))).signalled(false)).unwrap();
        }
        let received = std::iter::repeat_with(|| next(&mut cq)).filter(|done| done.op() == Op::Recv);
        let mut last = before;
        for (n, done) in (0..90).zip(received) {
            let WallClock(time) = *done.fields().unwrap();
            assert!(last < time && time < SystemTime::now() + Duration::from_secs(1), "{time:?} after {last:?}");
            assert_eq!((done.token(), bytes(&done)), (n.into(), pattern(n.into(), n)));
            last = time;
        }
    }
}

#[test]
fn a_run_has_the_fields_of_its_signalled_request_and_a_failure_none() {
    for device in devices() {
        let (mut qp, mut cq, pd) = looped::<Timestamp>(&device);
        let target = pd.alloc_shared(2, Access::REMOTE_WRITE).unwrap();
        assert!(cq.poll().unwrap().is_empty());
        qp.post(Request::write(b"a", target.remote()).signalled(false)).unwrap();
        qp.write(b"b", target.remote().slice(1..).unwrap(), 0).unwrap();
        qp.write(b"c", RemoteSlice::new(4096, 1, 0).unwrap(), 0).unwrap();
        let [run, failure] = [next(&mut cq), next(&mut cq)];
        assert_eq!((run.requests(), run.fields().is_some(), contents(&target)), (2, true, b"ab".to_vec()));
        // The model's vendor code is the complement of the syndrome.
        assert_eq!((failure.code(), failure.fields(), failure.vendor_error()), (Status::REMOTE_ACCESS, None, 0xec));
    }
}

#[test]
fn moderation_holds_an_event_back_for_its_period() {
    const PERIOD: Duration = Duration::from_millis(4);
    for device in devices() {
        let [mut a, mut b] = across(&device, |qp| qp);
        b.cq.moderate(32, PERIOD).unwrap();
        fails(b.cq.moderate(1, Duration::from_millis(66)), ErrorKind::InvalidInput, &["66ms", "65.535ms"]);
        fails(b.cq.moderate(1, Duration::from_millis(5)), ErrorKind::InvalidInput, &["5ms", "mlx5"]);
        b.qp.recv(b.buf(&[0; 8]), 0).unwrap();
        b.cq.arm().unwrap();
        let start = Instant::now();
        a.qp.send(b"held", 0).unwrap();
        assert!(readable(b.cq.fd().unwrap(), PATIENCE) && start.elapsed() >= PERIOD);
        assert_eq!(bytes(&b.done()), b"held");
    }
}

/// Each entry here takes three blocks, so entries also wrap in their middle at the ring's end.
#[test]
fn messages_stay_whole_past_the_wrap_of_the_16_bit_counters() {
    const COUNT: u32 = 66_000;
    let [mut a, mut b] = across(&devices()[0], |qp| qp.send_depth(128).recv_depth(128).max_inline(128));
    let mut free: Bufs = b.pd.alloc(128 * 128).unwrap().into_bufs(128).unwrap().into_iter().collect();
    let message = |n: u32| n.to_be_bytes().repeat(32);
    for first in (0..COUNT).step_by(120) {
        for n in first..first + 120 {
            b.qp.recv(free.next().unwrap(), 0).unwrap();
            a.qp.post(Request::send(&message(n)[..]).signalled(n % 40 == 39)).unwrap();
        }
        ended(&mut a.cq, 120);
        for n in first..first + 120 {
            let done = b.done();
            assert_eq!(bytes(&done), message(n));
            free.put(done.into_bufs());
        }
    }
    stays_quiet(&mut b.cq);
}
