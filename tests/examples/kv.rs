use std::net::SocketAddr;
use std::thread;

use rdma_verbs::{Access, Connection, ErrorKind, RemoteSlice, Shared};

use crate::programs::*;
use crate::support::{Child, Finished, TestDevice, run};

/// The most that a key and its value take together.
const MAX_PAIR: usize = 4084;

fn kv(verb: &str, address: SocketAddr, words: &[impl AsRef<std::ffi::OsStr>]) -> Finished {
    run(&mut command("kv", verb, address, words), LIMIT)
}

fn open(address: SocketAddr) -> (Connection, RemoteSlice) {
    let connection = connect(address);
    let table = RemoteSlice::from_bytes(&connection.recv().unwrap().unwrap()).unwrap();
    (connection, table)
}

/// A request to store `value` under `key`.
fn entry(key: &str, value: &str) -> Vec<u8> {
    let lengths = [key, value].map(|text| (text.len() as u16).to_be_bytes());
    let rest = [lengths.as_flattened(), key.as_bytes(), value.as_bytes()].concat();
    [&crc::Crc::<u64>::new(&crc::CRC_64_ECMA_182).checksum(&rest).to_be_bytes(), &rest[..]].concat()
}

/// Starts `kv get` for `k`, against a server that lends a table and does nothing more. Every slot holds `slot`.
fn reader_of(device: &TestDevice, slot: &[u8]) -> (Child, Connection, Shared) {
    let (reader, connection) = client_of_ours("kv", device, "get", &["k".as_ref()]);
    let table = connection.pd().alloc_shared(1 << 20, Access::REMOTE_READ).unwrap();
    fill(&table, slot);
    connection.send(&table.remote().to_bytes()).unwrap();
    (reader, connection, table)
}

fn fill(table: &Shared, slot: &[u8]) {
    (0..table.len()).step_by(4096).for_each(|offset| table.write_at(offset, slot).unwrap());
}

#[test]
fn values_are_stored_replaced_and_read_until_the_table_is_full() {
    on_each_device(|device| {
        let (_server, address) = serve("kv", device, &[]);
        let largest = "x".repeat(MAX_PAIR - 1);
        kv("put", address, &["a", &largest, "b", &largest, "b", "\x1b[2J", "empty", ""]).success();
        let found = assert_fails(kv("get", address, &["a", "b", "empty", "c"]), "\"c\" has no value");
        assert_eq!(found.stdout, format!("{largest}\n\\x1b[2J\n\n"));

        // More keys than slots, so many of them collide.
        let pairs: Vec<_> = (0..257).map(|number| [format!("key{number}"), format!("value{number}")]).collect();
        let full = assert_fails(kv("put", address, pairs.as_flattened()), "the table is full");
        let stored = pairs.iter().position(|[key, _]| full.stderr.contains(&format!("\"{key}\""))).unwrap();
        assert!(stored > 128, "only {stored} keys fit");
        let keys: Vec<_> = pairs[..=stored].iter().map(|[key, _]| key).collect();
        let found = assert_fails(kv("get", address, &keys), &format!("\"key{stored}\" has no value"));
        assert!(found.stdout.lines().eq(pairs[..stored].iter().map(|[_, value]| value)), "{found:?}");
    });
}

#[test]
fn a_torn_value_is_read_again() {
    on_each_device(|device| {
        let (old, new) = (entry("k", &"o".repeat(3000)), entry("k", &"n".repeat(3000)));
        // Both ends are new, as they are if a device fetches the middle first.
        let mut torn = new.clone();
        torn[1024..1088].copy_from_slice(&old[1024..1088]);
        let (mut reader, connection, table) = reader_of(device, &torn);
        reader.wait_for_output("is torn; reading it again", LIMIT);
        assert_eq!(reader.stdout(), "");
        fill(&table, &new);
        assert!(connection.recv().unwrap().is_none(), "a get sent a message");
        assert_eq!(reader.wait(LIMIT).success().stdout, "n".repeat(3000) + "\n");
    });
}

#[test]
fn a_slot_that_stays_torn_is_an_error() {
    on_each_device(|device| {
        // Its lengths reach past the slot.
        let (reader, _connection, _table) = reader_of(device, &[0xff; 12]);
        assert_eq!(assert_fails(reader.wait(LIMIT), "is still torn after 10s").stdout, "");
    });
}

#[test]
fn a_get_that_races_with_puts_gives_only_whole_values() {
    on_each_device(|device| {
        let (_server, address) = serve("kv", device, &[]);
        let values = ["a".repeat(MAX_PAIR - 1), "b".repeat(2000), "c".repeat(MAX_PAIR - 1)];
        let (requests, (writer, _)) = (values.each_ref().map(|value| entry("k", value)), open(address));
        let put = |request: &Vec<u8>| {
            writer.send(request).unwrap();
            assert_eq!(answer(&writer), "");
        };
        put(&requests[0]);
        let found = thread::scope(|scope| {
            let reader = scope.spawn(|| kv("get", address, &["k"; 100]));
            requests.iter().cycle().take_while(|_| !reader.is_finished()).for_each(put);
            reader.join().unwrap().success().stdout
        });
        assert_eq!(found.lines().filter(|line| values.iter().any(|value| value == line)).count(), 100);
    });
}

#[test]
fn bad_requests_change_nothing() {
    on_each_device(|device| {
        let (_server, address) = serve("kv", device, &[]);
        assert_fails(kv("put", address, &["k", &"x".repeat(MAX_PAIR)]), "at most 4084");
        let (client, table) = open(address);
        let cut = entry("k", "value");
        for (request, reason) in [(&cut[..cut.len() - 1], "not an entry"), (&entry("", "value"), "1 byte or more")] {
            client.send(request).unwrap();
            assert!(answer(&client).contains(reason));
        }
        let refused = client.write(b"mine", table).unwrap_err();
        assert!(matches!(refused.kind(), ErrorKind::RemoteAccess | ErrorKind::Disconnected), "{refused}");

        let ((client, table), mut bytes) = (open(address), vec![1; 1 << 20]);
        client.read(&mut bytes, table).unwrap();
        assert!(bytes == vec![0; 1 << 20]);
    });
}
