//! A key-value store whose reads never involve the server's program.
//!
//! ```text
//! kv serve ADDRESS                         the address of one device
//! kv put ADDRESS KEY VALUE [KEY VALUE...]
//! kv get ADDRESS KEY...
//! ```
//!
//! The server lends each client its hash table, for reading only. A `put` is a message, and a `get` is a READ of a
//! slot. A READ that races with a `put` may see some old bytes and some new, and a device may fetch them in any order,
//! so a version number at each end would not show that. A checksum does, and the client then reads again.
#![forbid(unsafe_code)]

use std::process::ExitCode;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{env, thread};

use crc::{CRC_64_ECMA_182, Crc};
use rdma_verbs::{Access, Connection, ConnectionOptions, ErrorKind, Listener, RemoteSlice, Shared};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const USAGE: &str = "usage: kv serve ADDRESS | kv put ADDRESS KEY VALUE [KEY VALUE...] | kv get ADDRESS KEY...";
const SLOTS: usize = 256;
const SLOT: usize = 4096;
/// The most that a key and its value take together: a slot, less the checksum and the two lengths.
const MAX_PAIR: usize = SLOT - 8 - 2 * 2;
/// How many slots a key may be in, and so the most that a `get` has to look at.
const PROBES: usize = 16;
/// How long a client waits for an answer, or for a torn slot to become whole.
const PATIENCE: Duration = Duration::from_secs(10);
/// This one sums zeros to zero, so fresh memory is a table of whole, empty slots.
const CRC: Crc<u64> = Crc::<u64>::new(&CRC_64_ECMA_182);

fn main() -> ExitCode {
    let args: Vec<_> = env::args_os().skip(1).map(|word| word.into_encoded_bytes()).collect();
    let outcome = match &args[..] {
        [verb, address, words @ ..] => match (&verb[..], String::from_utf8_lossy(address), words.as_chunks()) {
            (b"serve", address, ([], [])) => serve(&address),
            (b"put", address, (pairs @ [_, ..], [])) => put(&address, pairs),
            (b"get", address, _) if !words.is_empty() => get(&address, words),
            _ => Err(USAGE.into()),
        },
        _ => Err(USAGE.into()),
    };
    outcome.inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// A key and its value; in an empty slot, an empty key.
struct Entry<'a> {
    key: &'a [u8],
    value: &'a [u8],
}

impl<'a> Entry<'a> {
    /// For a slot and for a `put` alike: a checksum of the rest, the two lengths, the key and the value; big-endian.
    fn encode(&self) -> Result<Vec<u8>> {
        let (key, value) = (self.key.len(), self.value.len());
        if key == 0 || key + value > MAX_PAIR {
            return Err(format!("a key has 1 byte or more, and at most {MAX_PAIR} together with its value").into());
        }
        let rest = [&(key as u16).to_be_bytes(), &(value as u16).to_be_bytes(), self.key, self.value].concat();
        Ok([&CRC.checksum(&rest).to_be_bytes(), &rest[..]].concat())
    }

    /// `None` if it is torn, in which case even its lengths may be nonsense.
    fn decode(bytes: &'a [u8]) -> Option<Self> {
        let (sum, rest) = bytes.split_first_chunk()?;
        let (&[k0, k1, v0, v1], pair) = rest.split_first_chunk()?;
        let (key, pair) = pair.split_at_checked(u16::from_be_bytes([k0, k1]).into())?;
        let value = pair.get(..u16::from_be_bytes([v0, v1]).into())?;
        (CRC.checksum(&rest[..4 + key.len() + value.len()]) == u64::from_be_bytes(*sum)).then_some(Self { key, value })
    }
}

/// The offsets of the slots that `key` may be in. No key moves or leaves, so the first empty one ends a search.
fn places(key: &[u8]) -> impl Iterator<Item = usize> {
    let home = (CRC.checksum(key) % SLOTS as u64) as usize;
    (home..home + PROBES).map(|slot| slot % SLOTS * SLOT)
}

fn serve(address: &str) -> Result {
    // In one domain, the table is registered once for all clients.
    let listener = Listener::bind_with(address, &ConnectionOptions::new().shared_pd().max_message(SLOT))?;
    let table = listener.pd()?.alloc_shared(SLOTS * SLOT, Access::REMOTE_READ)?;
    let (remote, table) = (table.remote(), Arc::new(Mutex::new(table)));
    println!("listening on {}", listener.local_addr());
    loop {
        let client = match listener.accept() {
            Err(error) if matches!(error.kind(), ErrorKind::Exhausted | ErrorKind::LockedMemory) => {
                eprintln!("turned a client away: {error}");
                continue;
            }
            accepted => accepted?,
        };
        let table = table.clone();
        let attend = move || {
            if let Err(error) = attend(&client, remote, &table) {
                eprintln!("{}: {error}", client.peer_addr());
            }
        };
        if let Err(error) = thread::Builder::new().spawn(attend) {
            eprintln!("turned a client away: {error}");
        }
    }
}

/// Answers each `put` with an empty message, or with the reason to refuse it.
fn attend(client: &Connection, remote: RemoteSlice, table: &Mutex<Shared>) -> Result {
    client.send(&remote.to_bytes())?;
    while let Some(request) = client.recv()? {
        // The lock keeps writers apart. Readers take no part in it.
        let stored = store(&*table.lock().map_err(|_| "another writer has panicked")?, &request);
        client.send(stored.err().map(|error| error.to_string()).unwrap_or_default().as_bytes())?;
    }
    Ok(())
}

fn store(table: &Shared, request: &[u8]) -> Result {
    let entry = Entry::decode(request).ok_or("the request is not an entry")?;
    let (bytes, mut slot) = (entry.encode()?, [0; SLOT]);
    for offset in places(entry.key) {
        table.read_at(offset, &mut slot)?;
        if Entry::decode(&slot).is_some_and(|old| old.key.is_empty() || old.key == entry.key) {
            return Ok(table.write_at(offset, &bytes)?);
        }
    }
    Err(format!("the table is full: all {PROBES} slots for this key are taken").into())
}

fn connect(address: &str) -> Result<(Connection, RemoteSlice)> {
    let server = Connection::connect_with(address, &ConnectionOptions::new().max_message(SLOT))?;
    server.set_recv_timeout(PATIENCE);
    server.set_send_timeout(PATIENCE);
    let table = RemoteSlice::from_bytes(&server.recv()?.ok_or("the server closed")?)?;
    if table.len() != SLOTS * SLOT {
        return Err(format!("the server's table has {} bytes, not {}", table.len(), SLOTS * SLOT).into());
    }
    Ok((server, table))
}

fn put(address: &str, pairs: &[[Vec<u8>; 2]]) -> Result {
    let requests = pairs.iter().map(|[key, value]| Entry { key, value }.encode()).collect::<Result<Vec<_>>>()?;
    let (server, _) = connect(address)?;
    for (request, [key, _]) in requests.iter().zip(pairs) {
        server.send(request)?;
        let reason = server.recv()?.ok_or("the server closed")?;
        if !reason.is_empty() {
            return Err(format!("the server refused \"{}\": {}", key.escape_ascii(), reason.escape_ascii()).into());
        }
    }
    Ok(())
}

fn get(address: &str, keys: &[Vec<u8>]) -> Result {
    let (server, table) = connect(address)?;
    for key in keys {
        let value = look_up(&server, table, key)?.ok_or_else(|| format!("\"{}\" has no value", key.escape_ascii()))?;
        println!("{}", value.escape_ascii());
    }
    Ok(())
}

fn look_up(server: &Connection, table: RemoteSlice, key: &[u8]) -> Result<Option<Vec<u8>>> {
    let mut slot = [0; SLOT];
    for offset in places(key) {
        let (start, mut pause) = (Instant::now(), Duration::ZERO);
        loop {
            server.read(&mut slot, table.slice(offset..)?)?;
            match Entry::decode(&slot) {
                Some(entry) if entry.key.is_empty() => return Ok(None),
                Some(entry) if entry.key == key => return Ok(Some(entry.value.to_vec())),
                Some(_) => break,
                None if start.elapsed() > PATIENCE => {
                    return Err(format!("slot {} is still torn after {PATIENCE:?}", offset / SLOT).into());
                }
                None if pause.is_zero() => eprintln!("slot {} is torn; reading it again", offset / SLOT),
                // The writer was interrupted, and may need this processor to finish.
                None => thread::sleep(pause),
            }
            pause = (2 * pause).clamp(Duration::from_micros(10), Duration::from_millis(100));
        }
    }
    Ok(None)
}
