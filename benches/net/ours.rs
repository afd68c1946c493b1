//! The runs of `Connection` and `Stream`.

use std::io::{Read, Write};

use rdma_verbs::{Access, Connection, ConnectionOptions, Listener};

use crate::{Contender, IN_FLIGHT, Job, LARGE, Result, SMALL, Site, TIMEOUT, Wait, contender};

fn pair(site: Site, options: &ConnectionOptions) -> Result<(Connection, Connection)> {
    let listener = Listener::bind_with(site.any_port(), options)?;
    let address = listener.local_addr();
    let server = std::thread::spawn(move || listener.accept_timeout(TIMEOUT));
    let ends = (Connection::connect_with(address, options)?, server.join().expect("accepting panicked")?);
    for end in [&ends.0, &ends.1] {
        end.set_recv_timeout(TIMEOUT);
        end.set_send_timeout(TIMEOUT);
    }
    Ok(ends)
}

fn expect(received: Option<usize>, len: usize) -> Result<()> {
    if received == Some(len) { Ok(()) } else { Err(format!("received {received:?} bytes, for {len}").into()) }
}

fn receive(connection: &Connection, len: usize) -> Result<()> {
    expect(connection.recv()?.map(|message| message.len()), len)
}

/// A step is a small message each way.
pub fn trips(site: Site, wait: Wait, steps: usize) -> Result<Contender> {
    let (client, server) = pair(site, &wait.options())?;
    let ask = move |steps| {
        (0..steps).try_for_each(|_| {
            client.send(&[1; SMALL])?;
            receive(&client, SMALL)
        })
    };
    let answer = move |steps| {
        (0..steps).try_for_each(|_| {
            receive(&server, SMALL)?;
            Ok(server.send(&[2; SMALL])?)
        })
    };
    Ok(contender(site, steps, ask, answer))
}

/// A step is a large message. A run ends when the server has said that it has them all.
fn large(
    site: Site,
    (client, server): (Connection, Connection),
    steps: usize,
    send: impl Fn(&Connection) -> Result<()> + Send + 'static,
    mut take: impl FnMut(&Connection) -> Result<()> + Send + 'static,
) -> Contender {
    let sender = move |steps| (0..steps).try_for_each(|_| send(&client)).and_then(|()| receive(&client, 0));
    let receiver = move |steps| (0..steps).try_for_each(|_| take(&server)).and_then(|()| Ok(server.send(&[])?));
    contender(site, steps, sender, receiver)
}

pub fn registered(site: Site, wait: Wait, steps: usize) -> Result<Contender> {
    let ends = pair(site, &wait.options())?;
    let source = ends.0.pd().register(vec![1; LARGE])?.freeze(Access::empty())?;
    let sink = ends.1.pd().alloc_shared(LARGE, Access::REMOTE_WRITE)?;
    Ok(large(
        site,
        ends,
        steps,
        move |end| Ok(end.send_from(&source, ..)?),
        move |end| expect(end.recv_into(&sink, ..)?, LARGE),
    ))
}

/// As `registered`, with a place prepared for as many messages as the yardstick has WRITEs in flight.
pub fn prepared(site: Site, wait: Wait, steps: usize) -> Result<Contender> {
    let ends = pair(site, &wait.options())?;
    let source = ends.0.pd().register(vec![1; LARGE])?.freeze(Access::empty())?;
    let sink = ends.1.pd().alloc_shared(IN_FLIGHT * LARGE, Access::REMOTE_WRITE)?;
    let places = (0..IN_FLIGHT).map(|place| place * LARGE..(place + 1) * LARGE);
    places.clone().try_for_each(|place| ends.1.prepare_recv(&sink, place))?;
    let mut places = places.cycle();
    let take = move |end: &Connection| {
        let place = places.next().ok_or("there is no place")?;
        expect(end.recv_into(&sink, place.clone())?, LARGE)?;
        Ok(end.prepare_recv(&sink, place)?)
    };
    Ok(large(site, ends, steps, move |end| Ok(end.send_from(&source, ..)?), take))
}

pub fn plain(site: Site, wait: Wait, steps: usize) -> Result<Contender> {
    let message = vec![1; LARGE];
    Ok(large(site, pair(site, &wait.options())?, steps, move |end| Ok(end.send(&message)?), |end| receive(end, LARGE)))
}

pub fn stream(site: Site, wait: Wait, Job { size, count, steps, buffer }: Job) -> Result<Contender> {
    let end = |connection: Connection, turns: [bool; 2]| {
        let (mut stream, mut bytes) = (connection.into_stream(), vec![1; size]);
        move |steps| {
            for writes in std::iter::repeat_n(turns, steps).flatten() {
                for _ in 0..count {
                    if writes { stream.write_all(&bytes) } else { stream.read_exact(&mut bytes) }?;
                }
            }
            Ok(())
        }
    };
    let (client, server) = pair(site, &wait.options().window(buffer))?;
    Ok(contender(site, steps, end(client, [true, false]), end(server, [false, true])))
}
