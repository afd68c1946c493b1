// The program that guide.md builds. That page's test runs it, and checks that the steps add up to this file.

use std::time::{Duration, Instant};

use rdma_verbs::{Access, Buf, Bufs, CmId, Cq, Error, ErrorKind, Pd, Qp, RemoteSlice, Request, Result};

const TIMEOUT: Duration = Duration::from_secs(30);
const BUFFERS: usize = 16;
const BLOCK_SIZE: usize = 1024;
const BLOCKS: usize = 8;

/// One end of a connection.
struct Peer {
    id: CmId,
    pd: Pd,
    cq: Cq,
    qp: Qp,
    free: Bufs,
}

impl Peer {
    fn new(id: CmId) -> Result<Self> {
        let context = id.context()?;
        let pd = context.alloc_pd()?;
        let cq = context.cq(32).build()?;
        let qp = pd.qp().send_depth(16).recv_depth(16).build(&cq, &cq)?;
        let free = pd.alloc(BUFFERS * BLOCK_SIZE)?.into_bufs(BLOCK_SIZE)?.into_iter().collect();
        Ok(Self { id, pd, cq, qp, free })
    }

    fn take_buffer(&mut self) -> Result<Buf> {
        self.free.next().ok_or_else(|| Error::new(ErrorKind::Exhausted, "every buffer is in flight"))
    }
}

// Tokens, which tell the completions apart.
const RECEIVE: u64 = 1;
const SEND: u64 = 2;
const WRITE: u64 = 3;
const READ: u64 = 4;

impl Peer {
    fn post_receive(&mut self) -> Result<()> {
        let buf = self.take_buffer()?;
        Ok(self.qp.recv(buf, RECEIVE)?)
    }

    fn post_send(&mut self, message: &[u8]) -> Result<()> {
        let mut buf = self.take_buffer()?;
        buf.set(message)?;
        Ok(self.qp.send(buf, SEND)?)
    }
}

impl Peer {
    /// Returns the buffers of the next completion with `token`, and frees those of earlier completions.
    fn wait_for(&mut self, token: u64, timeout: Duration) -> Result<Bufs> {
        let deadline = Instant::now() + timeout;
        while Instant::now() < deadline {
            let Some(completion) = self.cq.wait(Duration::from_millis(100))?.next() else {
                // If the peer has gone, this call flushes the queue pair, and the next wait reports that.
                self.id.is_disconnected()?;
                continue;
            };
            let status = completion.status();
            if status.is_ok() && completion.token() == token {
                return Ok(completion.into_bufs());
            }
            self.free.put(completion.into_bufs());
            status?;
        }
        Err(Error::new(ErrorKind::TimedOut, "the peer did not answer"))
    }

    fn receive(&mut self, timeout: Duration) -> Result<Vec<u8>> {
        let bufs = self.wait_for(RECEIVE, timeout)?;
        let message = bufs.iter().flat_map(|buf| buf.to_vec()).collect();
        self.free.put(bufs);
        Ok(message)
    }
}

fn server(listener: &CmId) -> Result<()> {
    let mut peer = Peer::new(listener.next_request(TIMEOUT)?)?;
    peer.post_receive()?;
    peer.post_receive()?;
    peer.id.accept(&peer.qp, &[], TIMEOUT)?;

    assert_eq!(peer.receive(TIMEOUT)?, b"hello");
    let store = peer.pd.alloc_shared(BLOCKS * BLOCK_SIZE, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
    peer.post_send(&store.remote().to_bytes())?;

    // The client now uses `store`, and this thread takes no part in that.
    assert_eq!(peer.receive(TIMEOUT)?, b"stored");
    let mut block = [0; BLOCK_SIZE];
    for number in 0..BLOCKS {
        store.read_at(number * BLOCK_SIZE, &mut block)?;
        assert_eq!(block, [number as u8; BLOCK_SIZE]);
    }
    peer.post_send(b"checked")?;
    peer.id.wait_disconnected(TIMEOUT)
}

fn connect(address: (&str, u16)) -> Result<(Peer, RemoteSlice)> {
    let mut peer = Peer::new(CmId::resolved(address, TIMEOUT)?)?;
    peer.post_receive()?;
    peer.id.connect(&peer.qp, &[], TIMEOUT)?;

    peer.post_send(b"hello")?;
    let answer = match peer.receive(Duration::from_secs(1)) {
        Err(error) if error.kind() == ErrorKind::TimedOut => {
            // siw can overlook a connection's first message until more arrives, so post an empty WRITE.
            peer.qp.write(&b""[..], RemoteSlice::new(0, 0, 0)?, SEND)?;
            peer.receive(TIMEOUT)?
        }
        answer => answer?,
    };
    Ok((peer, RemoteSlice::from_bytes(&answer)?))
}

fn write_and_read(peer: &mut Peer, store: RemoteSlice) -> Result<()> {
    let place = store.slice(100..108)?;
    let mut buf = peer.take_buffer()?;
    buf.set(b"far away")?;
    peer.qp.write(buf, place, WRITE)?;
    let bufs = peer.wait_for(WRITE, TIMEOUT)?;
    peer.free.put(bufs);

    let destination = peer.qp.attach(&peer.pd.alloc_for_reads(BLOCK_SIZE)?)?;
    peer.qp.read(destination.span(..8)?, place, READ)?;
    let _ = peer.wait_for(READ, TIMEOUT)?; // A span has no `Buf` to hand back.
    let mut copy = [0; 8];
    destination.read_at(0, &mut copy)?;
    assert_eq!(&copy, b"far away");
    Ok(())
}

fn store_blocks(peer: &mut Peer, store: RemoteSlice) -> Result<()> {
    let mut requests = Vec::new();
    for number in 0..BLOCKS {
        let mut buf = peer.take_buffer()?;
        buf.set(&[number as u8; BLOCK_SIZE])?;
        let request = Request::write(buf, store.slice(number * BLOCK_SIZE..)?);
        requests.push(request.token(WRITE).signalled(number == BLOCKS - 1));
    }
    let mut requests = requests.into_iter();
    peer.qp.batch(|batch| requests.try_for_each(|request| batch.push(request)))?;

    peer.post_receive()?;
    peer.post_send(b"stored")?;
    assert_eq!(peer.receive(TIMEOUT)?, b"checked");
    Ok(())
}

fn make_mistakes(mut peer: Peer, store: RemoteSlice) -> Result<()> {
    // The crate refuses to write 8 bytes to a range of 4.
    let mut buf = peer.take_buffer()?;
    buf.set(b"too long")?;
    let refused = peer.qp.write(buf, store.slice(..4)?, WRITE).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::OutOfBounds);
    println!("  refused: {refused}");
    peer.free.put(refused.value);

    // Only the server's device can tell that an rkey is wrong.
    peer.post_receive()?;
    let destination = peer.qp.attach(&peer.pd.alloc_for_reads(8)?)?;
    peer.qp.read(destination.span(..)?, RemoteSlice::new(store.addr(), 8, !store.rkey())?, READ)?;
    println!("  failed: {}", peer.wait_for(READ, TIMEOUT).unwrap_err());

    // Dropping the queue pair completes whatever is still posted.
    drop(peer.qp);
    while let Some(completion) = peer.cq.poll()?.next() {
        peer.free.put(completion.into_bufs());
    }
    assert_eq!(peer.free.count(), BUFFERS);
    peer.id.disconnect()
}

fn client(address: (&str, u16)) -> Result<()> {
    let (mut peer, store) = connect(address)?;
    write_and_read(&mut peer, store)?;
    store_blocks(&mut peer, store)?;
    println!("  stored {BLOCKS} blocks");
    make_mistakes(peer, store)
}

fn main() -> Result<()> {
    let devices = std::env::var("RDMA_VERBS_DEVICES").expect("set RDMA_VERBS_DEVICES to NAME=ADDRESS");
    for device in devices.split(',') {
        let (name, ip) = device.split_once('=').expect("each device is NAME=ADDRESS");
        println!("{name}:");
        let listener = CmId::listening((ip, 7471))?;
        let server = std::thread::spawn(move || server(&listener));
        client((ip, 7471))?;
        server.join().expect("the server panicked")?;
    }
    Ok(())
}
