//! Today's `Connection` and `Stream` against those of the release, in both roles.

mod conversation;

use rdma_verbs::{Connection, Listener};

use crate::programs::LIMIT;
use crate::support::{Child, devices, released};

fn talks_to_the_release(layer: &str) {
    for device in devices() {
        let listener = Listener::bind(device.fresh_address()).unwrap();
        let client = Child::spawn(released("peer").args([layer, "call", &listener.local_addr().to_string()]));
        conversation::hold(layer, listener.accept_timeout(LIMIT).unwrap(), false);
        client.wait(LIMIT).success();

        let address = device.fresh_address();
        let mut server = Child::spawn(released("peer").args([layer, "serve", &address.to_string()]));
        server.wait_for_output("listening", LIMIT);
        conversation::hold(layer, Connection::connect(address).unwrap(), true);
        server.wait(LIMIT).success();
    }
}

#[test]
fn a_connection_talks_to_the_releases() {
    talks_to_the_release("messages");
}

#[test]
fn a_stream_talks_to_the_releases() {
    talks_to_the_release("bytes");
}
