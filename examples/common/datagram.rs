//! What `udaddy` and `mckey` share: bursts of datagrams between identifiers of rdma_cm.
//!
//! A datagram's immediate value is the number of the queue pair that sent it. Its bytes mean nothing.

use std::time::Duration;

use rdma_verbs::{
    CmId, Completion, Context, Cq, Datagram, DatagramPeer, Destination, Device, Error, ErrorKind, LinkLayer, Op,
    PortSpace, Qp, QpBuilder, Request, Result,
};

use super::args::{Args, invalid};
use super::{PATIENCE, violation};

pub const USAGE: &str = "
  -b ADDRESS  the local address
  -c COUNT    how many queue pairs (1)
  -C COUNT    datagrams that each sends or receives (10)
  -S BYTES    the size of a datagram, up to the MTU (100)
  -p SPACE    the port space: 0x111 for UDP, 0x2 for IPoIB (UDP)";

/// The flags that both programs have.
pub struct Options {
    pub source: Option<String>,
    pub connections: u16,
    pub count: u32,
    pub size: usize,
    pub space: PortSpace,
}

impl Default for Options {
    fn default() -> Self {
        Self { source: None, connections: 1, count: 10, size: 100, space: PortSpace::UDP }
    }
}

impl Options {
    pub fn take(&mut self, flag: &str, args: &mut Args) -> Result<()> {
        match flag {
            "-b" => self.source = Some(args.text()?),
            "-c" => self.connections = args.number()?,
            "-C" => self.count = args.number()?,
            "-S" => self.size = args.number()?,
            "-p" => self.space = PortSpace::from_raw(args.number()?),
            _ => return Err(args.unknown()),
        }
        if self.connections == 0 { Err(invalid("-c must be at least 1")) } else { Ok(()) }
    }

    /// A new identifier in the chosen port space.
    pub fn id(&self) -> Result<CmId> {
        if self.space == PortSpace::IPOIB && !has_infiniband()? {
            let message = "the IPoIB port space needs an InfiniBand port, and this machine has none";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        CmId::new(self.space)
    }

    /// How many datagrams make a burst. With a size of 0 the programs only connect.
    pub fn burst(&self) -> u32 {
        if self.size == 0 { 0 } else { self.count }
    }
}

fn has_infiniband() -> Result<bool> {
    let ports = Device::list()?.iter().map(|device| device.open()?.ports()).collect::<Result<Vec<_>>>()?;
    Ok(ports.iter().flatten().any(|port| port.link_layer == LinkLayer::INFINIBAND))
}

/// An identifier with its datagram queue pair.
pub struct Node {
    pub id: CmId,
    pub qp: Qp<Datagram>,
    cq: Cq,
    burst: u32,
    size: usize,
}

impl Node {
    /// Makes a queue pair for `id`, which has its device, with room for one burst each way.
    pub fn new(
        id: CmId,
        options: &Options,
        settings: impl FnOnce(QpBuilder<Datagram>) -> QpBuilder<Datagram>,
    ) -> Result<Self> {
        let (context, burst) = (id.context()?, options.burst());
        let depth = burst.max(1);
        let cq = context.cq(depth.saturating_mul(2)).build()?;
        let builder = context.alloc_pd()?.qp().datagram().port(id.port()).qkey(id.qkey()?);
        let qp = settings(builder.send_depth(depth).recv_depth(depth)).build(&cq, &cq)?;
        check_size(&context, id.port(), options.size)?;
        Ok(Self { id, qp, cq, burst, size: options.size })
    }

    /// Posts the receives for a burst. A datagram that finds none is dropped.
    pub fn expect_burst(&mut self) -> Result<()> {
        if self.burst > 0 {
            for buf in self.qp.pd().alloc(self.burst as usize * self.size)?.into_bufs(self.size)? {
                self.qp.recv(buf, 0)?;
            }
        }
        Ok(())
    }

    pub fn destination(&self, peer: &DatagramPeer) -> Result<Destination> {
        self.qp.destination(&self.qp.pd().create_ah(&peer.path)?, peer.qp_num, peer.qkey)
    }

    /// Posts a burst of datagrams.
    pub fn send_burst(&mut self, to: &Destination) -> Result<()> {
        for buf in self.qp.pd().alloc(self.burst as usize * self.size)?.into_bufs(self.size)? {
            self.qp.post(Request::send_to(buf, to).immediate(self.qp.number()))?;
        }
        Ok(())
    }

    /// Waits until a burst of `op`s has completed, and returns the last. The first may take `first_within`.
    pub fn finish_burst(&mut self, op: Op, first_within: Option<Duration>) -> Result<Completion> {
        let mut count = 0;
        loop {
            let Some(done) = self.cq.wait(if count == 0 { first_within } else { Some(PATIENCE) })?.next() else {
                let message = format!("only {count} of {} datagrams within {PATIENCE:?}", self.burst);
                return Err(Error::new(ErrorKind::TimedOut, message));
            };
            done.status()?;
            if done.op() == Op::Recv {
                self.check(&done)?;
            }
            count += u32::from(done.op() == op);
            if count == self.burst {
                return Ok(done);
            }
        }
    }

    fn check(&self, datagram: &Completion) -> Result<()> {
        if datagram.received() != self.size {
            return Err(violation(format!("a datagram has {} bytes, but -S is {}", datagram.received(), self.size)));
        }
        if datagram.immediate() != datagram.source().map(|source| source.qp_num) {
            return Err(violation("a datagram does not carry its sender's queue pair number"));
        }
        Ok(())
    }
}

/// Refuses a size that could not be sent, before a peer has to wait for it.
pub fn check_size(context: &Context, port: u8, size: usize) -> Result<()> {
    let mtu = context.port(port)?.mtu.bytes();
    if size > mtu {
        let message = format!("a datagram of {size} bytes does not fit the MTU of {}, {mtu}", context.name());
        return Err(Error::new(ErrorKind::MessageTooLarge, message));
    }
    Ok(())
}
