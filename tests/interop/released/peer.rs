//! The release's side of the conversation: `released-peer LAYER serve|call ADDRESS`. See `scripts/lib/released-build`.

mod conversation;

use rdma_verbs::{Connection, Listener};

fn main() {
    let [_, layer, role, address] = &std::env::args().collect::<Vec<_>>()[..] else { panic!("three arguments") };
    if role == "call" {
        return conversation::hold(layer, Connection::connect(address).unwrap(), true);
    }
    let listener = Listener::bind(address).unwrap();
    println!("listening");
    conversation::hold(layer, listener.accept().unwrap(), false);
}
