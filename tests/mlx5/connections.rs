//! How a `Connection` ends, and what `flush` waits for, while packets are held up or lost.

use std::process::Command;
use std::time::Duration;

use rdma_verbs::*;

use crate::support::pair::{PATIENCE, contents, eventually, fails};
use crate::support::{Child, TestDevice, devices, model};

const BRIEF: Duration = Duration::from_millis(20);

fn pair_with(device: &TestDevice, options: &ConnectionOptions) -> (Connection, Connection) {
    let listener = Listener::bind(device.fresh_address()).unwrap();
    let ends = std::thread::scope(|scope| {
        let server = scope.spawn(|| listener.accept_timeout(PATIENCE).unwrap());
        (Connection::connect_with(listener.local_addr(), options).unwrap(), server.join().unwrap())
    });
    ends.1.set_recv_timeout(PATIENCE);
    ends
}

fn pair(device: &TestDevice) -> (Connection, Connection) {
    pair_with(device, &ConnectionOptions::new().linger(PATIENCE))
}

/// Gives an order for every queue pair of the card that `end` is on.
fn order(verb: &str, end: &Connection) {
    model::order(&format!("{verb} {} all", end.pd().context().name()));
}

fn shared(end: &Connection, bytes: &[u8]) -> Shared {
    let region = end.pd().alloc_shared(bytes.len(), Access::REMOTE_READ | Access::REMOTE_WRITE).unwrap();
    region.write_at(0, bytes).unwrap();
    region
}

#[test]
fn flush_does_not_return_while_an_operation_that_timed_out_is_under_way() {
    model::alone(|| {
        for (device, reads) in devices().iter().flat_map(|device| [(device, true), (device, false)]) {
            let (client, server) = pair(device);
            let (ours, theirs) = (shared(&client, &[1; 5000]), shared(&server, &[2; 5000]));
            order("hold", &client);
            client.set_send_timeout(BRIEF);
            let remote = theirs.remote();
            let outcome =
                if reads { client.read_into(&ours, .., remote) } else { client.write_from(&ours, .., remote) };
            fails(outcome, ErrorKind::TimedOut, &["20ms"]);
            fails(client.try_flush(), ErrorKind::WouldBlock, &["block"]);
            fails(client.flush(), ErrorKind::TimedOut, &["deliver everything"]);
            order("release", &client);
            client.set_send_timeout(PATIENCE);
            client.flush().unwrap();
            assert_eq!([contents(&ours), contents(&theirs)], [[1 + u8::from(reads); 5000]; 2]);
        }
    });
}

#[test]
fn a_write_that_is_on_its_way_does_not_land_after_abort() {
    model::alone(|| {
        for device in devices() {
            let (client, server) = pair(&device);
            let region = shared(&server, &[0; 8]);
            order("hold", &client);
            client.set_send_timeout(BRIEF);
            fails(client.write(b"too late", region.remote()), ErrorKind::TimedOut, &["WRITE to"]);
            server.abort().unwrap();
            order("release", &client);
            client.set_send_timeout(PATIENCE);
            fails(client.flush(), ErrorKind::Disconnected, &["without being closed"]);
            assert_eq!(contents(&region), [0; 8]);
        }
    });
}

#[cfg(feature = "tokio")]
#[test]
fn a_close_that_is_cancelled_ends_sending_and_leaves_the_rest_to_abort() {
    model::alone(|| {
        let runtime = ::tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        for device in devices() {
            runtime.block_on(async {
                let listener = tokio::Listener::bind(device.fresh_address()).await.unwrap();
                let client = tokio::Connection::connect(listener.local_addr());
                let (client, server) = ::tokio::try_join!(client, listener.accept()).unwrap();
                let region = server.pd().alloc_shared(4, Access::REMOTE_WRITE).unwrap();
                let card = server.pd().context().name();
                model::order(&format!("cut {card} all"));
                assert!(::tokio::time::timeout(BRIEF, server.close()).await.is_err(), "nothing has answered it");
                fails(server.send(b"more").await, ErrorKind::Disconnected, &["has shut down"]);
                server.abort().unwrap();
                model::order(&format!("mend {card} all"));
                fails(client.write(b"late", region.remote()).await, ErrorKind::Disconnected, &["without being closed"]);
                assert_eq!(contents(&region), [0; 4]);
            });
        }
    });
}

#[test]
fn a_peer_that_has_left_is_not_taken_for_a_dead_machine() {
    model::alone(|| {
        for device in devices() {
            let (client, server) = pair(&device);
            let card = client.pd().context().name();
            order("hold", &client);
            client.send(b"unanswered").unwrap();
            eventually("the SEND is on the wire", || model::count(card, None)["held"] == 1);
            server.abort().unwrap();
            order("release", &client);
            order("exhaust", &client);
            fails(client.recv(), ErrorKind::Disconnected, &["without being closed"]);
        }
    });
}

/// The link comes back only after the drops, so one that had waited for its retries to run out would give no clean end.
#[test]
fn drops_do_not_wait_for_a_machine_that_is_silent() {
    model::alone(|| {
        for device in devices() {
            let (clients, servers): (Vec<_>, Vec<_>) = (0..25).map(|_| pair(&device)).unzip();
            let card = clients[0].pd().context().name().to_owned();
            clients.iter().for_each(|client| client.send(b"earlier").unwrap());
            model::order(&format!("cut {card} all"));
            drop(clients);
            model::order(&format!("mend {card} all"));
            for server in servers {
                assert_eq!(*server.recv().unwrap().unwrap(), *b"earlier");
                assert!(server.recv().unwrap().is_none());
            }
        }
    });
}

#[test]
fn a_dropped_connection_is_given_up_after_the_linger_time() {
    model::alone(|| {
        for device in devices() {
            let options = ConnectionOptions::new().linger(Duration::from_millis(300)).peer_timeout(None);
            let (client, server) = pair_with(&device, &options);
            let card = client.pd().context().name().to_owned();
            model::order(&format!("hold {card} all"));
            drop(client);
            fails(server.recv(), ErrorKind::Disconnected, &["without being closed"]);
            model::order(&format!("release {card} all"));
            drop(server);
            eventually("both ends are destroyed", || model::count(&card, None)["qp"] == 0);
        }
    });
}

#[test]
fn a_process_that_exits_after_a_drop_still_delivers() {
    const SERVER: &str = "RDMA_VERBS_SERVER";
    if let Ok(address) = std::env::var(SERVER) {
        let client = Connection::connect_with(address, &ConnectionOptions::new().linger(PATIENCE)).unwrap();
        client.recv().unwrap();
        order("cut", &client);
        client.send(b"last").unwrap();
        drop(client);
        println!("dropped");
        std::process::exit(0);
    }
    model::alone(|| {
        let listener = Listener::bind(devices()[0].fresh_address()).unwrap();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([std::thread::current().name().unwrap(), "--exact", "--nocapture"]);
        let mut client = Child::spawn(command.env(SERVER, listener.local_addr().to_string()));
        let server = listener.accept_timeout(PATIENCE).unwrap();
        server.set_recv_timeout(PATIENCE);
        server.send(b"accepted").unwrap();
        client.wait_for_output("dropped", PATIENCE);
        std::thread::sleep(BRIEF);
        model::DEVICES.iter().for_each(|card| drop(model::order(&format!("mend {card} all"))));
        assert_eq!(*server.recv().unwrap().unwrap(), *b"last");
        assert!(server.recv().unwrap().is_none());
        client.wait(PATIENCE).success();
    });
}
