//! Messages of 64 bytes on a `Connection`, sent and received in bursts of 8.
//!
//! The counts include what the bursts cause: reaping send completions, posting receives again, and returning credit.

use std::net::IpAddr;
use std::time::Duration;

use rdma_verbs::{Connection, ConnectionOptions, Listener, Result};

use crate::{DEPTH, ROUNDS, SIZE, TIMEOUT};

const BURST: usize = 8;
const BURSTS: usize = ROUNDS * DEPTH / BURST;
const MESSAGE: [u8; SIZE] = [7; SIZE];

fn options() -> ConnectionOptions {
    ConnectionOptions::new().connect_timeout(TIMEOUT).peer_timeout(None)
}

/// Long enough for a burst, or the credit for one, to arrive.
fn pause() -> Duration {
    Duration::from_millis(if std::env::var_os("RDMA_VERBS_MODEL").is_some() { 15 } else { 100 })
}

#[inline(never)]
fn cost_blocking_send(connection: &Connection) -> Result<()> {
    (0..BURST).try_for_each(|_| connection.send(std::hint::black_box(&MESSAGE)))
}

#[inline(never)]
fn cost_blocking_recv(connection: &Connection) -> Result<()> {
    for _ in 0..BURST {
        assert_eq!(std::hint::black_box(&connection.recv()?).as_ref().map(|message| message.len()), Some(SIZE));
    }
    Ok(())
}

pub fn run(ip: IpAddr) -> Result<()> {
    let listener = Listener::bind_with((ip, 0), &options())?;
    let (sender, receiver) = std::thread::scope(|scope| {
        let accepted = scope.spawn(|| listener.accept_timeout(TIMEOUT));
        (
            Connection::connect_with(listener.local_addr(), &options()),
            accepted.join().expect("accepting does not panic"),
        )
    });
    let (sender, receiver) = (sender?, receiver?);
    for _ in 0..BURSTS {
        std::thread::sleep(pause());
        cost_blocking_send(&sender)?;
        std::thread::sleep(pause());
        cost_blocking_recv(&receiver)?;
    }
    #[cfg(feature = "tokio")]
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(tasks::run(ip))?;
    Ok(())
}

#[cfg(feature = "tokio")]
mod tasks {
    use std::future::poll_fn;
    use std::pin::pin;
    use std::task::{Context, Poll};

    use rdma_verbs::tokio::{Connection, Listener};

    use super::*;

    /// Polls `future` by hand, so that the runtime's scheduler is not counted.
    #[inline(always)]
    fn now<T>(cx: &mut Context<'_>, future: impl Future<Output = T>) -> T {
        let Poll::Ready(output) = pin!(future).poll(cx) else { panic!("the burst had to wait") };
        output
    }

    #[inline(never)]
    fn cost_async_send(cx: &mut Context<'_>, connection: &Connection) -> Result<()> {
        (0..BURST).try_for_each(|_| now(cx, connection.send(std::hint::black_box(&MESSAGE))))
    }

    #[inline(never)]
    fn cost_async_recv(cx: &mut Context<'_>, connection: &Connection) -> Result<()> {
        for _ in 0..BURST {
            let message = now(cx, connection.recv())?;
            assert_eq!(std::hint::black_box(&message).as_ref().map(|message| message.len()), Some(SIZE));
        }
        Ok(())
    }

    pub async fn run(ip: IpAddr) -> Result<()> {
        let (listener, options) = (Listener::bind_with((ip, 0), &options()).await?, options());
        let connecting = Connection::connect_with(listener.local_addr(), &options);
        let (sender, receiver) = tokio::try_join!(connecting, listener.accept())?;
        for _ in 0..BURSTS {
            tokio::time::sleep(pause()).await;
            poll_fn(|cx| Poll::Ready(cost_async_send(cx, &sender))).await?;
            tokio::time::sleep(pause()).await;
            poll_fn(|cx| Poll::Ready(cost_async_recv(cx, &receiver))).await?;
        }
        sender.close().await.and(receiver.abort())
    }
}
