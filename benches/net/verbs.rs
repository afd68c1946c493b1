//! The same work on the verbs layer, with no protocol.

use rdma_verbs::{Access, CmId, Completion, Cq, Op, Qp, Request};

use crate::{Contender, IN_FLIGHT, LARGE, Result, SMALL, Site, TIMEOUT, Wait, contender};

const DEPTH: u32 = 31;

struct End {
    qp: Qp,
    cq: Cq,
    id: CmId,
}

impl End {
    fn new(id: CmId) -> Result<Self> {
        let context = id.context()?;
        let (pd, cq) = (context.alloc_pd()?, context.cq(2 * DEPTH).build()?);
        let mut qp = pd.qp().send_depth(DEPTH).recv_depth(DEPTH).build(&cq, &cq)?;
        for buf in pd.alloc(DEPTH as usize * SMALL)?.into_bufs(SMALL)? {
            qp.recv(buf, 0)?;
        }
        Ok(Self { qp, cq, id })
    }

    fn next(&mut self, wait: Wait) -> Result<Completion> {
        let done = match wait {
            Wait::Sleep | Wait::Default => self.cq.wait(TIMEOUT)?.next().ok_or("no completion came")?,
            Wait::Poll => loop {
                if let Some(done) = self.cq.poll()?.next() {
                    break done;
                }
            },
        };
        done.status()?;
        Ok(done)
    }

    fn send(&mut self) -> Result<()> {
        Ok(self.qp.post(Request::send(&[1; SMALL][..]).signalled(false))?)
    }

    fn receive(&mut self, wait: Wait) -> Result<()> {
        loop {
            let done = self.next(wait)?;
            if done.op() == Op::Recv {
                return Ok(self.qp.recv(done.into_bufs().next().ok_or("a receive has no buffer")?, 0)?);
            }
        }
    }
}

fn pair(site: Site) -> Result<(End, End)> {
    let listener = CmId::listening(site.any_port())?;
    let client = End::new(CmId::resolved(listener.local_addr().ok_or("the listener has no address")?, TIMEOUT)?)?;
    let server = std::thread::spawn(move || -> Result<End> {
        let end = End::new(listener.next_request(TIMEOUT)?)?;
        end.id.accept(&end.qp, &[], TIMEOUT)?;
        Ok(end)
    });
    client.id.connect(&client.qp, &[], TIMEOUT)?;
    Ok((client, server.join().expect("accepting panicked")?))
}

/// A step is an inline, unsignalled SEND each way.
pub fn trips(site: Site, wait: Wait, steps: usize) -> Result<Contender> {
    let (mut client, mut server) = pair(site)?;
    let ask = move |steps| (0..steps).try_for_each(|_| client.send().and_then(|()| client.receive(wait)));
    let answer = move |steps| (0..steps).try_for_each(|_| server.receive(wait).and_then(|()| server.send()));
    Ok(contender(site, steps, ask, answer))
}

/// A step is a large WRITE. A run ends with a short READ, since iWARP reports a WRITE before it has landed.
///
/// In `lockstep` each WRITE is followed by such a READ, and the next waits for it. That round trip is the least that a
/// protocol needs if the receiver names the place for one message at a time.
pub fn writes(site: Site, wait: Wait, steps: usize, lockstep: bool) -> Result<Contender> {
    let (mut client, server) = pair(site)?;
    let source = client.qp.attach(&client.qp.pd().register(vec![1; LARGE])?.freeze(Access::empty())?)?;
    let sink = server.qp.pd().alloc_shared(LARGE, Access::REMOTE_WRITE | Access::REMOTE_READ)?;
    let (to, landing) = (sink.remote(), client.qp.attach(&client.qp.pd().alloc_shared(8, Access::REMOTE_WRITE)?)?);
    let mut write = move |steps: usize| {
        for step in 0..steps {
            if step >= IN_FLIGHT {
                drop(client.next(wait)?);
            }
            client.qp.write(source.span(..)?, to, 0)?;
        }
        client.qp.read(landing.span(..)?, to, 0)?;
        (0..=steps.min(IN_FLIGHT)).try_for_each(|_| client.next(wait).map(drop))
    };
    let write = move |steps| if lockstep { (0..steps).try_for_each(|_| write(1)) } else { write(steps) };
    let keep_alive = move |_| {
        let _ = (&server, &sink);
        Ok(())
    };
    Ok(contender(site, steps, write, keep_alive))
}
