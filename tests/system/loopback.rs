//! The kernel takes a loopback address for a wildcard, and connects nothing through it.

use rdma_verbs::*;

use crate::support::pair::*;
use crate::support::{devices, fresh_port};

#[test]
fn a_loopback_address_is_refused_at_both_ends_and_lets_nobody_in() {
    for host in ["127.0.0.1", "::1", "localhost"] {
        let address = (host, fresh_port());
        let words = ["loopback address", "use the address of a device"];
        fails(Listener::bind(address), ErrorKind::NoDevice, &words);

        let listener = CmId::new(PortSpace::TCP).unwrap();
        listener.bind(address).unwrap();
        fails(listener.listen(1), ErrorKind::NoDevice, &words);
        for device in devices() {
            let error = Connection::connect((device.ip, address.1)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionRefused, "{error}");
        }
        assert!(listener.channel().wait(std::time::Duration::ZERO).unwrap().is_none());
        fails(Connection::connect(address), ErrorKind::NoDevice, &words);
    }
}
