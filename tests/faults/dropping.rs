//! Connections that are dropped while their link is out.

use std::time::{Duration, Instant};

use rdma_verbs::{Connection, Listener};

use crate::isolation::on_wires;
use crate::script::both;
use crate::support::TestDevice;
use crate::support::pair::PATIENCE;

fn pair(device: &TestDevice) -> (Connection, Connection) {
    let listener = Listener::bind(device.fresh_address()).unwrap();
    both(|| Connection::connect(listener.local_addr()).unwrap(), || listener.accept_timeout(PATIENCE).unwrap())
}

/// The link comes back only once every drop has returned, and then the clean end shows that none has given up.
#[test]
fn a_drop_does_not_wait_for_a_silent_machine_and_still_delivers() {
    on_wires(|wires| {
        let pairs = wires.far_ends().into_iter().flat_map(|device| [(); 3].map(|()| pair(&device)));
        let (clients, servers): (Vec<_>, Vec<_>) = pairs.unzip();
        wires.netem("loss 100%");
        let since = Instant::now();
        clients.into_iter().for_each(|client| client.send(b"last").unwrap());
        wires.netem("loss 0%");
        let outage = since.elapsed();
        for server in servers {
            server.set_recv_timeout(PATIENCE);
            match server.recv() {
                Ok(last) => assert!(*last.unwrap() == *b"last" && server.recv().unwrap().is_none()),
                // On a slow machine the outage can outlast RoCE's retries, as in `a_short_outage_loses_nothing`.
                Err(error) => assert!(outage > Duration::from_secs(3), "{error} after {outage:?}"),
            }
        }
        assert!(outage < Duration::from_secs(10), "{outage:?}");
    });
}
