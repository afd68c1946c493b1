//! Sends one message from three buffers into two, over a connection from this process to itself, and shows what
//! happens to a request that cannot be posted.
//!
//! ```sh
//! scatter_gather 192.0.2.1    # the address of an RDMA device
//! ```

#![forbid(unsafe_code)]

mod common;

use std::net::SocketAddr;
use std::process::ExitCode;
use std::thread;

use common::args::{self, invalid, lookup};
use common::{PATIENCE, completion, printable, silence};
use rdma_verbs::{Buf, Bufs, CmId, Cq, Pd, Result};

const USAGE: &str = "Usage: scatter_gather ADDRESS\nADDRESS is that of an RDMA device of this machine.";

fn main() -> ExitCode {
    common::finish(parse().and_then(run))
}

fn parse() -> Result<SocketAddr> {
    match &args::parse(USAGE, |_, args| Err(args.unknown()))?[..] {
        [host] => lookup(host, 0),
        _ => Err(invalid("give one address")),
    }
}

fn run(address: SocketAddr) -> Result<()> {
    let listener = CmId::listening(address)?;
    let address = listener.local_addr().unwrap_or(address);
    thread::scope(|scope| {
        let receiver = scope.spawn(|| receive(&listener));
        send(address)?;
        receiver.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn send(address: SocketAddr) -> Result<()> {
    let id = CmId::resolved(address, PATIENCE)?;
    let (pd, mut cq) = domain_and_queue(&id)?;
    let mut qp = pd.qp().max_send_sge(3).build(&cq, &cq)?;
    id.connect(&qp, &[], PATIENCE)?;

    // One segment too many: nothing is sent, the error says why, and it hands the buffers back.
    let words = [buf(&pd, "gathered ")?, buf(&pd, "and ")?, buf(&pd, "scattered")?, buf(&pd, "!")?];
    let Err(refused) = qp.send(words, 0) else { unreachable!("the queue pair takes 3 segments") };
    println!("refused: {refused}");

    qp.send(refused.value.take(3).collect::<Bufs>(), 0)?;
    // Until here the device owned the buffers, and no code could touch them.
    println!("sent {} buffers", completion(&mut cq)?.into_bufs().count());
    id.disconnect()
}

fn receive(listener: &CmId) -> Result<()> {
    let id = listener.next_request(PATIENCE)?.ok_or_else(silence)?;
    let (pd, mut cq) = domain_and_queue(&id)?;
    let mut qp = pd.qp().max_recv_sge(2).build(&cq, &cq)?;
    let (head, body) = pd.alloc(4096)?.into_buf()?.split_at(8)?;
    qp.recv([head, body], 0)?;
    id.accept(&qp, &[], PATIENCE)?;

    // Each buffer is as long as what it got.
    for buf in completion(&mut cq)?.into_bufs() {
        println!("received {} bytes: \"{}\"", buf.len(), printable(&buf));
    }
    // The sender may still be waiting for its acknowledgement.
    id.wait_disconnected(PATIENCE)?;
    Ok(())
}

fn domain_and_queue(id: &CmId) -> Result<(Pd, Cq)> {
    let context = id.context()?;
    Ok((context.alloc_pd()?, context.cq(32).build()?))
}

fn buf(pd: &Pd, text: &str) -> Result<Buf> {
    Ok(pd.register(text.as_bytes().to_vec())?.into_buf()?)
}
