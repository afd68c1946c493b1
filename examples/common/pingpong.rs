//! The game that the four ping-pong programs play.
//!
//! On each queue pair the client sends a message and the server sends it back, until `iters` have gone each way. All
//! receives name the same memory, so a deep queue of large messages needs no more than a shallow one.

use std::ops::Range;
use std::time::{Duration, Instant};

use rdma_verbs::{
    Completion, Context, Cq, CqBuilder, Device, Endpoint, Fields, Mtu, Op, Pd, QpBuilder, QpControl, Result, Transport,
};

use super::args::{self, Args, invalid};
use super::exchange::exchange;
use super::{PATIENCE, completion, silence, violation};

const USAGE: &str = "\
Without HOST, waits for one client. With it, connects to that server.

  -p, --port PORT       the TCP port for swapping addresses (18515)
  -d, --ib-dev NAME     the device (the first)
  -i, --ib-port PORT    the device's port (1)
  -g, --gid-idx INDEX   the local GID (a routable one, where the port needs one)
  -l, --sl LEVEL        the service level (0)
  -n, --iters COUNT     messages in each direction (1000)
  -r, --rx-depth COUNT  receives to keep posted (500)
  -e, --events          sleep between completions rather than poll
  -c, --chk             check the bytes received; a C client needs it too";

/// The flags that all four programs have, and two that most have.
pub struct Options {
    pub server: Option<String>,
    pub port: u16,
    pub device: Option<String>,
    pub ib_port: u8,
    pub gid_index: Option<u8>,
    pub service_level: u8,
    pub size: usize,
    pub mtu: Option<Mtu>,
    pub iters: u32,
    pub rx_depth: u32,
    pub events: bool,
    pub check: bool,
}

/// What [`Options::play`] asks of a program.
pub enum Turn<'a, F> {
    /// Send [`Options::outgoing`] on the queue pair with this index.
    Send(usize),
    /// Post a receive in place of this one.
    Received(&'a Completion<F>),
}

/// Where one queue pair is in the game.
#[derive(Clone, Copy)]
struct Lane {
    sending: bool,
    our_turn: bool,
}

impl Options {
    /// Reads the command line. `size` is the default, and without a default `mtu` there is no such flag. Flags that
    /// only this program has go to `other`, and are described in `other_usage`.
    pub fn parse(
        size: usize,
        mtu: Option<Mtu>,
        other_usage: &str,
        mut other: impl FnMut(&str, &mut Args) -> Result<()>,
    ) -> Result<Self> {
        let mut usage = format!("Usage: {} [FLAG...] [HOST]\n{USAGE}", env!("CARGO_CRATE_NAME"));
        usage += &format!("\n  -s, --size BYTES      the size of a message ({size})");
        if let Some(mtu) = mtu {
            usage += &format!("\n  -m, --mtu BYTES       the path's MTU, the same on both sides ({})", mtu.bytes());
        }
        let mut options = Self {
            server: None,
            port: 18515,
            device: None,
            ib_port: 1,
            gid_index: None,
            service_level: 0,
            size,
            mtu,
            iters: 1000,
            rx_depth: 500,
            events: false,
            check: false,
        };
        let mut hosts = args::parse(&(usage + other_usage), |flag, args| {
            match flag {
                "-p" | "--port" => options.port = args.number()?,
                "-d" | "--ib-dev" => options.device = Some(args.text()?),
                "-i" | "--ib-port" => options.ib_port = args.number()?,
                "-g" | "--gid-idx" => options.gid_index = Some(args.number()?),
                "-l" | "--sl" => options.service_level = args.number()?,
                "-s" | "--size" => options.size = args.number::<u32>()? as usize,
                "-m" | "--mtu" if mtu.is_some() => options.mtu = Some(Mtu::from_bytes(args.number()?)?),
                "-n" | "--iters" => options.iters = args.number()?,
                "-r" | "--rx-depth" => options.rx_depth = args.number()?,
                "-e" | "--events" => options.events = true,
                "-c" | "--chk" => options.check = true,
                _ => other(flag, args)?,
            }
            Ok(())
        })?;
        options.server = hosts.pop();
        if !hosts.is_empty() {
            return Err(invalid("give one host at most"));
        }
        if options.iters == 0 || options.rx_depth == 0 {
            return Err(invalid("--iters and --rx-depth must be at least 1"));
        }
        Ok(options)
    }

    /// Opens the device, and makes a protection domain on it.
    pub fn open(&self) -> Result<Pd> {
        match &self.device {
            Some(name) => Context::open(name)?.alloc_pd(),
            None => Device::list()?[0].open()?.alloc_pd(),
        }
    }

    /// A completion queue for all receives, and for one send on each of `qps` queue pairs.
    pub fn cq(&self, pd: &Pd, qps: u32) -> CqBuilder {
        pd.context().cq(self.rx_depth.saturating_add(qps))
    }

    pub fn qp(&self, pd: &Pd) -> QpBuilder {
        let mut builder = pd.qp().send_depth(1).recv_depth(self.rx_depth);
        if let Some(index) = self.gid_index {
            builder = builder.gid_index(index);
        }
        if let Some(mtu) = self.mtu {
            builder = builder.mtu(mtu);
        }
        builder.port(self.ib_port).service_level(self.service_level)
    }

    /// What the program's region holds at the start: the place for receives, then the client's message.
    pub fn memory(&self) -> Vec<u8> {
        // A server that checks wants a zero at the start of each of its pages.
        let message = (0..self.size).map(|at| if at % 4096 == 0 { 0 } else { (at % 251) as u8 });
        std::iter::repeat_n(0xff, self.size).chain(message).chain([0]).collect()
    }

    /// Where in the region messages arrive.
    pub fn incoming(&self) -> Range<usize> {
        0..self.size
    }

    /// Where in the region messages are sent from.
    pub fn outgoing(&self) -> Range<usize> {
        if self.server.is_some() { self.size..2 * self.size } else { self.incoming() }
    }

    /// What to tell the peer. A C peer routes by any GID that it is given, so there is one only where it is wanted.
    pub fn endpoint<T: Transport>(&self, qp: &QpControl<T>) -> Result<Endpoint> {
        let mut endpoint = qp.endpoint()?;
        if self.gid_index.is_none() && !qp.pd().context().port(self.ib_port)?.needs_gid {
            endpoint.gid = None;
        }
        Ok(endpoint)
    }

    /// Swaps the address of a program's only queue pair for the peer's, and gives that to `connect`.
    pub fn meet<T: Transport, R>(&self, qp: &QpControl<T>, connect: impl FnOnce(&Endpoint) -> Result<R>) -> Result<R> {
        exchange(self.server.as_deref(), self.port, 1, &[self.endpoint(qp)?], |peers| connect(&peers[0]))
    }

    /// Plays on the queue pairs with these numbers, which are connected and have receives, and prints the speed.
    pub fn play<F: Fields>(
        &self,
        cq: &mut Cq<F>,
        qp_nums: &[u32],
        mut take_turn: impl FnMut(Turn<F>) -> Result<()>,
    ) -> Result<()> {
        let mut lanes = vec![Lane { sending: false, our_turn: self.server.is_some() }; qp_nums.len()];
        let (mut posted, mut sent, mut received, start) = (0, 0, 0, Instant::now());
        while sent < self.iters || received < self.iters {
            for (index, lane) in lanes.iter_mut().enumerate() {
                if lane.our_turn && !lane.sending && posted < self.iters {
                    take_turn(Turn::Send(index))?;
                    *lane = Lane { sending: true, our_turn: false };
                    posted += 1;
                }
            }
            let done = if self.events { completion(cq)? } else { spin(cq)? };
            for (lane, _) in lanes.iter_mut().zip(qp_nums).filter(|(_, number)| **number == done.qp_num()) {
                match done.op() {
                    Op::Recv if done.received() != self.size => {
                        return Err(violation(format!("the peer sent {} bytes, not {}", done.received(), self.size)));
                    }
                    Op::Recv => {
                        take_turn(Turn::Received(&done))?;
                        (lane.our_turn, received) = (true, received + 1);
                    }
                    _ => (lane.sending, sent) = (false, sent + 1),
                }
            }
        }
        self.report(start.elapsed());
        Ok(())
    }

    fn report(&self, time: Duration) {
        let (iters, seconds) = (self.iters, time.as_secs_f64());
        let bytes = 2 * self.size as u64 * u64::from(iters);
        println!("{bytes} bytes in {seconds:.2} seconds = {:.2} Mbit/sec", bytes as f64 * 8e-6 / seconds);
        println!("{iters} iters in {seconds:.2} seconds = {:.2} usec/iter", seconds * 1e6 / f64::from(iters));
    }

    /// With `--chk`, checks the last message, which `read` copies from the start of the region. A client knows every
    /// byte of it, and a server only the first of each page.
    pub fn verify(&self, read: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        if !self.check {
            return Ok(());
        }
        let (mut received, expected) = (vec![0; self.size], self.memory().split_off(self.size));
        read(&mut received)?;
        let step = if self.server.is_some() { 1 } else { rustix::param::page_size() };
        if let Some(at) = (0..self.size).step_by(step).find(|&at| received[at] != expected[at]) {
            return Err(violation(format!("byte {at} is {:#04x}, not {:#04x}", received[at], expected[at])));
        }
        println!("the data is valid");
        Ok(())
    }
}

/// Like [`completion`], without sleeping.
fn spin<F: Fields>(cq: &mut Cq<F>) -> Result<Completion<F>> {
    let start = Instant::now();
    while start.elapsed() < PATIENCE {
        // Reading the clock costs more than a poll.
        for _ in 0..1024 {
            if let Some(done) = cq.poll()?.next() {
                return done.status().map(|()| done);
            }
        }
    }
    Err(silence())
}
