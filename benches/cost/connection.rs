//! Messages of 64 bytes on a `Connection`, sent and received in bursts of 8.
//!
//! The counts include what the bursts cause: reaping send completions, posting receives again, and returning credit.

use std::hint::black_box;
use std::net::IpAddr;
use std::time::Duration;

use rdma_verbs::{CmId, Connection, ConnectionOptions, Listener, Result};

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

/// Makes a pair of counted functions. `black_box` of the name keeps the compiler from merging it with another pair.
macro_rules! counted {
    ($send:ident, $recv:ident) => {
        #[inline(never)]
        fn $send(connection: &Connection) -> Result<()> {
            black_box(stringify!($send));
            (0..BURST).try_for_each(|_| connection.send(black_box(&MESSAGE)))
        }

        #[inline(never)]
        fn $recv(connection: &Connection) -> Result<()> {
            black_box(stringify!($recv));
            for _ in 0..BURST {
                assert_eq!(black_box(&connection.recv()?).as_ref().map(|message| message.len()), Some(SIZE));
            }
            Ok(())
        }
    };
}
counted!(cost_blocking_send, cost_blocking_recv);
counted!(cost_direct_send, cost_direct_recv);

fn bursts(ip: IpAddr, options: &ConnectionOptions, [send, recv]: [fn(&Connection) -> Result<()>; 2]) -> Result<()> {
    let listener = Listener::bind_with((ip, 0), options)?;
    let (sender, receiver) = std::thread::scope(|scope| {
        let accepted = scope.spawn(|| listener.accept_timeout(TIMEOUT));
        (Connection::connect_with(listener.local_addr(), options), accepted.join().expect("accepting does not panic"))
    });
    let (sender, receiver) = (sender?, receiver?);
    for _ in 0..BURSTS {
        std::thread::sleep(pause());
        send(&sender)?;
        std::thread::sleep(pause());
        recv(&receiver)?;
    }
    Ok(())
}

pub fn run(ip: IpAddr) -> Result<()> {
    let has_direct = CmId::listening((ip, 0))?.context()?.cq(1).direct().build()?.is_direct();
    bursts(ip, &options(), [cost_blocking_send, cost_blocking_recv])?;
    if has_direct {
        bursts(ip, &options().direct(), [cost_direct_send, cost_direct_recv])?;
    }
    #[cfg(feature = "tokio")]
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        tasks::bursts(ip, &options(), [tasks::cost_async_send, tasks::cost_async_recv]).await?;
        if has_direct {
            tasks::bursts(ip, &options().direct(), [tasks::cost_async_direct_send, tasks::cost_async_direct_recv])
                .await?;
        }
        Ok::<_, rdma_verbs::Error>(())
    })?;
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

    macro_rules! counted_async {
        ($send:ident, $recv:ident) => {
            #[inline(never)]
            pub fn $send(cx: &mut Context<'_>, connection: &Connection) -> Result<()> {
                black_box(stringify!($send));
                (0..BURST).try_for_each(|_| now(cx, connection.send(black_box(&MESSAGE))))
            }

            #[inline(never)]
            pub fn $recv(cx: &mut Context<'_>, connection: &Connection) -> Result<()> {
                black_box(stringify!($recv));
                for _ in 0..BURST {
                    let message = now(cx, connection.recv())?;
                    assert_eq!(black_box(&message).as_ref().map(|message| message.len()), Some(SIZE));
                }
                Ok(())
            }
        };
    }
    counted_async!(cost_async_send, cost_async_recv);
    counted_async!(cost_async_direct_send, cost_async_direct_recv);

    type Burst = fn(&mut Context<'_>, &Connection) -> Result<()>;

    pub async fn bursts(ip: IpAddr, options: &ConnectionOptions, [send, recv]: [Burst; 2]) -> Result<()> {
        let listener = Listener::bind_with((ip, 0), options).await?;
        let connecting = Connection::connect_with(listener.local_addr(), options);
        let (sender, receiver) = tokio::try_join!(connecting, listener.accept())?;
        for _ in 0..BURSTS {
            tokio::time::sleep(pause()).await;
            poll_fn(|cx| Poll::Ready(send(cx, &sender))).await?;
            tokio::time::sleep(pause()).await;
            poll_fn(|cx| Poll::Ready(recv(cx, &receiver))).await?;
        }
        sender.close().await.and(receiver.abort())
    }
}
