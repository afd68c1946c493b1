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
use common::{PATIENCE, completion, printable};
use rdma_verbs::{Buf, Bufs, CmId, Cq, Pd, Qp, Result};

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

/// One end of the connection.
struct End {
    id: CmId,
    qp: Qp,
    cq: Cq,
}

fn run(address: SocketAddr) -> Result<()> {
    let listener = CmId::listening(address)?;
    let address = listener.local_addr().unwrap_or(address);
    let (mut sender, mut receiver) = thread::scope(|scope| {
        let accepting = scope.spawn(|| accept(&listener));
        let sender = connect(address)?;
        accepting.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map(|receiver| (sender, receiver))
    })?;

    let (head, body) = receiver.qp.pd().alloc(4096)?.into_buf()?.split_at(8)?;
    receiver.qp.recv([head, body], 0)?;
    send(&mut sender)?;
    // Each buffer is as long as what it got.
    for buf in completion(&mut receiver.cq)?.into_bufs() {
        println!("received {} bytes: \"{}\"", buf.len(), printable(&buf));
    }
    sender.id.disconnect()
}

fn send(End { qp, cq, .. }: &mut End) -> Result<()> {
    // One segment too many: nothing is sent, the error says why, and it hands the buffers back.
    let pd = qp.pd();
    let words = [buf(pd, "gathered ")?, buf(pd, "and ")?, buf(pd, "scattered")?, buf(pd, "!")?];
    let Err(refused) = qp.send(words, 0) else { unreachable!("the queue pair takes 3 segments") };
    println!("refused: {refused}");

    qp.send(refused.value.take(3).collect::<Bufs>(), 0)?;
    // Until here the device owned the buffers, and no code could touch them.
    println!("sent {} buffers", completion(cq)?.into_bufs().count());
    Ok(())
}

fn connect(address: SocketAddr) -> Result<End> {
    let end = End::new(CmId::resolved(address, PATIENCE)?)?;
    end.id.connect(&end.qp, &[], PATIENCE)?;
    Ok(end)
}

fn accept(listener: &CmId) -> Result<End> {
    let end = End::new(listener.next_request(PATIENCE)?)?;
    end.id.accept(&end.qp, &[], PATIENCE)?;
    Ok(end)
}

impl End {
    fn new(id: CmId) -> Result<Self> {
        let context = id.context()?;
        let cq = context.cq(32).build()?;
        let qp = context.alloc_pd()?.qp().max_send_sge(3).max_recv_sge(2).build(&cq, &cq)?;
        Ok(Self { id, qp, cq })
    }
}

fn buf(pd: &Pd, text: &str) -> Result<Buf> {
    Ok(pd.register(text.as_bytes().to_vec())?.into_buf()?)
}
