//! The async types.

use std::io::IoSlice;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdma_verbs::tokio::{Connection, Cq, DeviceEvents, EventChannel, Listener};
use rdma_verbs::{CmEventKind, CmId, DeviceEventKind, ErrorKind, Features, PortSpace};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::common::*;
use crate::support::devices;
use crate::support::pair::{End, buf, bytes, devices_with, next, node};

fn sendable<F: Future + Send>(future: F) -> F {
    future
}

#[test]
fn every_call_works_and_its_future_is_send() {
    for device in devices() {
        block_on(sendable(async {
            let [client, server] = task_pair(&device, &options()).await;
            let (bytes, ours, theirs) =
                (pattern(200_000, 1), shared(client.pd(), 200_000), shared(server.pd(), 200_000));
            let (source, mut copy) = (frozen(client.pd(), &bytes), vec![0; 100_000]);
            assert!(*tokio::try_join!(client.send(&bytes), server.recv()).unwrap().1.unwrap() == bytes);
            let (_, len) = tokio::try_join!(client.send_from(&source, ..), server.recv_into(&theirs, ..)).unwrap();
            assert!(len == Some(200_000) && contents(&theirs, 0..200_000) == bytes);

            client.write(&bytes[1..100_001], theirs.remote()).await.unwrap();
            client.read(&mut copy, theirs.remote()).await.unwrap();
            client.write_from(&source, 2.., theirs.remote()).await.unwrap();
            client.read_into(&ours, 2.., theirs.remote()).await.unwrap();
            assert!(copy == bytes[1..100_001] && contents(&ours, 2..200_000) == bytes[2..]);
            if device.has(Features::ATOMICS) {
                let word = server.pd().alloc_shared(8, rdma_verbs::Access::all()).unwrap();
                assert_eq!(client.fetch_add(word.remote(), 5).await.unwrap(), 0);
                assert_eq!(client.compare_swap(word.remote(), 5, 6).await.unwrap(), 5);
            }

            client.flush().await.and(client.shutdown().await).unwrap();
            assert!(server.recv().await.unwrap().is_none());
            server.send(b"last").await.and(server.close().await).unwrap();
            assert_eq!(*client.recv().await.unwrap().unwrap(), *b"last");
            assert!(client.recv().await.unwrap().is_none());
        }));
    }
}

#[test]
fn many_tasks_on_many_threads_share_a_connection() {
    const TASKS: u8 = 60;
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(3).enable_all().build().unwrap();
    let message = |n: u8| vec![n; [1, 2000, 40_000][usize::from(n % 3)]];
    for device in devices() {
        let test = async {
            let ([client, server], mut tasks) = (task_pair(&device, &options()).await.map(Arc::new), JoinSet::new());
            let region = shared(server.pd(), 100 * usize::from(TASKS));
            for n in 0..TASKS {
                let (client, server) = (client.clone(), server.clone());
                let place = region.remote().slice(100 * usize::from(n)..).unwrap();
                tasks.spawn(async move {
                    let (ours, mut copy) = (message(n), [0; 100]);
                    let echo = async { server.send(&server.recv().await?.unwrap()).await };
                    let one_sided =
                        async { client.write(&[n; 100], place).await.and(client.read(&mut copy, place).await) };
                    let (reply, ..) = tokio::try_join!(client.recv(), echo, client.send(&ours), one_sided).unwrap();
                    let reply = reply.unwrap();
                    assert!(copy == [n; 100] && *reply == message(reply[0]));
                    reply[0]
                });
            }
            let mut seen = tasks.join_all().await;
            seen.sort_unstable();
            assert!(seen.into_iter().eq(0..TASKS));
        };
        runtime.block_on(async { timeout(4 * PATIENCE, test).await }).unwrap();
    }
}

#[test]
fn a_cancelled_read_leaves_its_region_alive_and_the_connection_working() {
    for device in devices() {
        block_on(async {
            let [client, server] = task_pair(&device, &options()).await;
            let (theirs, mut copy) = (shared(server.pd(), 1 << 19), vec![0; 1 << 19]);
            theirs.write_at(0, &[7; 8]).unwrap();
            for len in [8, 20_000, 1 << 19] {
                let ours = shared(client.pd(), len);
                poll_once(client.read_into(&ours, .., theirs.remote())).await;
                poll_once(client.read(&mut copy[..len], theirs.remote())).await;
            }
            client.read(&mut copy[..20_000], theirs.remote()).await.unwrap();
            assert_eq!(copy[..9], [7, 7, 7, 7, 7, 7, 7, 7, 0]);
        });
    }
}

async fn poll_once(future: impl Future) {
    tokio::select!(biased; _ = future => {}, () = async {} => {});
}

#[test]
fn dropping_delivers_everything_even_as_the_runtime_ends() {
    for device in devices() {
        let listener = listen(&device, &options());
        let visit = || {
            block_on(async {
                let client = Connection::connect_with(listener.local_addr(), &options()).await.unwrap();
                client.send(&[5; 50_000]).await.unwrap();
            });
        };
        let ((), server) = both(visit, || listener.accept_timeout(PATIENCE).unwrap());
        expect(&server, &[5; 50_000]);
        assert!(server.recv().unwrap().is_none());
    }
}

#[test]
fn a_stream_splits_and_half_closes() {
    for device in devices() {
        block_on(sendable(async {
            let [client, server] = task_pair(&device, &options()).await.map(Connection::into_stream);
            let ((mut reader, mut writer), (mut from, mut to)) = (client.split(), server.split());
            let echo = tokio::spawn(async move { tokio::io::copy(&mut from, &mut to).await.unwrap() });
            let (bytes, mut copy) = (pattern(500_000, 2), Vec::new());
            let write = async {
                assert_eq!(writer.write_vectored(&[IoSlice::new(&bytes[..1]), IoSlice::new(&bytes[1..9])]).await?, 9);
                writer.write_all(&bytes[9..]).await?;
                writer.shutdown().await
            };
            tokio::try_join!(write, reader.read_to_end(&mut copy)).unwrap();
            assert!(copy == bytes && echo.await.unwrap() == 500_000);
        }));
    }
}

#[test]
fn a_connect_that_is_given_up_does_not_block_the_runtime() {
    for device in devices() {
        block_on(async {
            let listener = Listener::bind_with(device.fresh_address(), &options()).await.unwrap();
            let (address, start) = (listener.local_addr(), Instant::now());
            let hasty = options().connect_timeout(Duration::from_millis(200));
            fails(Connection::connect_with(address, &hasty).await, ErrorKind::TimedOut, "connect_timeout");
            assert!(timeout(Duration::from_millis(200), Connection::connect(address)).await.is_err());
            // siw gives up by itself after 10 s, and until then the kernel holds whoever destroys the identifier.
            assert!(start.elapsed() < Duration::from_secs(9), "{:?}", start.elapsed());
            fails(Connection::connect(device.fresh_address()).await, ErrorKind::ConnectionRefused, "nobody listens");
        });
    }
}

#[test]
fn a_burst_of_clients_is_accepted_by_futures_that_keep_being_dropped() {
    const CLIENTS: u8 = 20;
    for device in devices() {
        block_on(async {
            let listener = Listener::bind_with(device.fresh_address(), &options()).await.unwrap();
            let (address, mut clients, mut seen) = (listener.local_addr(), JoinSet::new(), Vec::new());
            for n in 0..CLIENTS {
                clients.spawn(async move { Connection::connect_with(address, &options()).await?.send(&[n]).await });
            }
            while seen.len() < CLIENTS.into() {
                if let Ok(server) = timeout(Duration::from_millis(1), listener.accept()).await {
                    seen.push(server.unwrap().recv().await.unwrap().unwrap()[0]);
                }
            }
            clients.join_all().await.into_iter().for_each(Result::unwrap);
            seen.sort_unstable();
            assert!(seen.into_iter().eq(0..CLIENTS));
        });
    }
}

#[test]
fn two_awaited_operations_get_their_own_completions() {
    for device in devices() {
        let (End { qp: mut sender, cq: sent, id: _id, pd }, End { mut qp, cq, pd: its_pd, id: _its_id }) =
            device.pair();
        block_on(sendable(async {
            let (sent, cq) = (Cq::new(sent).unwrap(), Cq::new(cq).unwrap());
            for (token, buf) in (1..).zip(its_pd.alloc(24).unwrap().into_bufs(8).unwrap()) {
                qp.recv(buf, token).unwrap();
            }
            assert!(timeout(BRIEF, cq.completion(1)).await.is_err());
            let send = async {
                for text in [&b"one"[..], b"two", b"three"] {
                    sender.send(buf(&pd, text), 0)?;
                    sent.next().await?.status()?;
                }
                Ok(())
            };
            let (next, two, one, ()) = tokio::try_join!(cq.next(), cq.completion(2), cq.completion(1), send).unwrap();
            assert_eq!([one, two, next].map(|done| bytes(&done)), [&b"one"[..], b"two", b"three"]);
        }));
    }
}

#[test]
fn connection_events_can_be_awaited() {
    for device in devices() {
        let listener = CmId::listening(device.fresh_address()).unwrap();
        let address = listener.local_addr().unwrap();
        block_on(sendable(async {
            let id = CmId::new(PortSpace::TCP).unwrap();
            let (ours, theirs) = (id.channel().clone(), listener.channel().clone());
            let (ours, theirs) = (EventChannel::new(ours).unwrap(), EventChannel::new(theirs).unwrap());
            id.start_resolve(address, PATIENCE).unwrap();
            assert!(matches!(ours.next().await.unwrap().kind, CmEventKind::Resolved));
            let client = End::new(id, |builder| builder);
            client.id.start_connect(&client.qp, b"knock").unwrap();
            let CmEventKind::Request(request) = theirs.next().await.unwrap().kind else { panic!("not a request") };
            assert!(request.private_data().starts_with(b"knock"));
            let server = End::new(request, |builder| builder);
            server.id.start_accept(&server.qp, &[]).unwrap();
            let events = <[_; 2]>::from(tokio::try_join!(ours.next(), theirs.next()).unwrap());
            assert!(events.iter().all(|event| matches!(event.kind, CmEventKind::Established(_))));
            client.id.disconnect().unwrap();
            assert!(matches!(theirs.next().await.unwrap().kind, CmEventKind::Disconnected));
        }));
        fails(EventChannel::new(listener.channel().clone()), ErrorKind::InvalidInput, "inside a tokio runtime");
    }
}

#[test]
fn device_events_can_be_awaited() {
    for device in devices_with(Features::SRQ) {
        let (mut client, server) = (node(&device.open(), |builder| builder), device.open().alloc_pd().unwrap());
        let (mut srq, cq) = (server.srq(2).build().unwrap(), server.context().cq(64).build().unwrap());
        let qp = server.qp().srq(&srq).build(&cq, &cq).unwrap();
        let _ids = device.link(&client.qp, &qp);
        (0..2).for_each(|token| srq.recv(buf(&server, b"room"), token).unwrap());
        block_on(sendable(async {
            let events = DeviceEvents::new(server.context().events().unwrap()).unwrap();
            srq.set_limit(2).unwrap();
            let limit = async { while events.next().await.unwrap().kind != DeviceEventKind::SRQ_LIMIT_REACHED {} };
            tokio::join!(limit, async { client.qp.send(&b"one"[..], 0).unwrap() });
        }));
        assert_eq!(bytes(&next(&mut { cq })), b"one");
    }
}
