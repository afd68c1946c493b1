//! How the ping-pong programs tell each other about their queue pairs, over TCP.
//!
//! The client sends its records, the server connects its queue pairs and answers with its own, and the client ends
//! with `done` and a NUL. A record is `LID:QPN:PSN:GID` in 4, 6, 6 and 32 hexadecimal digits, and a NUL.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};

use rdma_verbs::{Endpoint, Error, Gid, Result};

use super::{PATIENCE, printable, violation};

const RECORD_LEN: usize = 52;
const DONE: [u8; 5] = *b"done\0";

/// Swaps `records` records with the `server`, or without one with the first client. `local` fills the first of
/// them, and `connect` gets as many of the peer's, before the peer can send.
pub fn exchange<T>(
    server: Option<&str>,
    port: u16,
    records: usize,
    local: &[Endpoint],
    connect: impl FnOnce(&[Endpoint]) -> Result<T>,
) -> Result<T> {
    local.iter().for_each(|endpoint| show("local address: ", endpoint));
    let unused = std::iter::repeat(Endpoint::new(0, 0, 0, None));
    let ours: String = local.iter().copied().chain(unused).take(records).map(encode).collect();
    let mut stream = match server {
        Some(host) => TcpStream::connect((host, port)).map_err(failed(&format!("connect to {host}, port {port}")))?,
        None => accept(port).map_err(failed(&format!("listen on port {port}")))?,
    };
    stream.set_read_timeout(Some(PATIENCE))?;

    if server.is_some() {
        stream.write_all(ours.as_bytes()).map_err(failed("send the local address"))?;
    }
    let mut theirs = vec![0; records * RECORD_LEN];
    stream.read_exact(&mut theirs).map_err(failed("read the peer's address"))?;
    let remote = theirs.chunks(RECORD_LEN).take(local.len()).map(decode).collect::<Result<Vec<_>>>()?;
    remote.iter().for_each(|endpoint| show("remote address:", endpoint));
    let connected = connect(&remote)?;

    if server.is_some() {
        stream.write_all(&DONE).map_err(failed("end the exchange"))?;
    } else {
        stream.write_all(ours.as_bytes()).map_err(failed("send the local address"))?;
        stream.read_exact(&mut [0; DONE.len()]).map_err(failed("read the end of the exchange"))?;
    }
    Ok(connected)
}

fn accept(port: u16) -> io::Result<TcpStream> {
    let any = [SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)), SocketAddr::from((Ipv4Addr::UNSPECIFIED, port))];
    Ok(TcpListener::bind(&any[..])?.accept()?.0)
}

fn failed(action: &str) -> impl FnOnce(io::Error) -> Error {
    move |cause| io::Error::new(cause.kind(), format!("cannot {action}: {cause}")).into()
}

fn encode(Endpoint { lid, qp_num, psn, gid, .. }: Endpoint) -> String {
    format!("{lid:04x}:{qp_num:06x}:{psn:06x}:{:032x}\0", u128::from_be_bytes(gid.unwrap_or_default().0))
}

fn decode(record: &[u8]) -> Result<Endpoint> {
    let parse = || {
        let mut fields = str::from_utf8(record).ok()?.strip_suffix('\0')?.split(':');
        let mut field = |digits| u128::from_str_radix(fields.next().filter(|field| field.len() == digits)?, 16).ok();
        let (lid, qp_num, psn, gid) = (field(4)? as u16, field(6)? as u32, field(6)? as u32, field(32)?);
        Some(Endpoint::new(qp_num, psn, lid, (gid != 0).then(|| Gid(gid.to_be_bytes()))))
    };
    match parse() {
        Some(endpoint) if endpoint.qp_num == 0 => Err(violation("the peer has fewer queue pairs than this side")),
        Some(endpoint) => Ok(endpoint),
        None => Err(violation(format!("the peer's address is not LID:QPN:PSN:GID, but \"{}\"", printable(record)))),
    }
}

fn show(label: &str, Endpoint { lid, qp_num, psn, gid, .. }: &Endpoint) {
    let gid = Ipv6Addr::from(gid.unwrap_or_default().0);
    println!("  {label} LID {lid:#06x}, QPN {qp_num:#08x}, PSN {psn:#08x}, GID {gid}");
}
