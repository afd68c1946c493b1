//! Receives of several segments.

use crate::support::devices;
use crate::support::pair::*;

#[test]
fn a_buffer_after_a_span_is_as_long_as_its_own_part() {
    for device in devices() {
        let (mut client, mut server) = device.pair_with(|qp| qp.max_recv_sge(4));
        let spans = server.sink(24);
        let mut bufs = [server.buf(&[9; 8]), server.buf(&[9; 64])];
        for (len, lens) in [(20, [4, 0]), (10, [0, 0]), (30, [8, 0]), (40, [8, 8])] {
            let [first, second] = bufs;
            let into = ((spans.span(..16).unwrap(), first), (spans.span(16..).unwrap(), second));
            server.qp.recv(into, 0).unwrap();
            let message = pattern(len, len as u8);
            client.qp.send(client.buf(&message), 0).unwrap();
            let done = server.done();
            assert_eq!(done.received(), len);
            let mut back = done.into_bufs();
            bufs = [(); 2].map(|()| back.next().unwrap());
            for ((buf, start), len) in bufs.iter().zip([16, 32]).zip(lens) {
                assert_eq!(buf[..], *message.get(start..start + len).unwrap_or_default());
            }
        }
        // Their places in those receives do not stay with them.
        server.qp.recv(bufs, 0).unwrap();
        client.qp.send(b"first...next", 0).unwrap();
        assert_eq!(bytes(&server.done()), b"first...next");
    }
}
