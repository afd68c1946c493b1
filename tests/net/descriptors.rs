//! How many descriptors a connection holds.

use std::os::fd::AsFd;

use rdma_verbs::ErrorKind;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::common::*;
use crate::support::devices;
use crate::support::pair::readable;

fn open() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

#[test]
fn a_connection_holds_three_and_one_more_for_an_event_loop() {
    for device in devices() {
        let listener = listen(&device, &options());
        let (_first, before) = (connect(&listener, &options()), open());
        let (client, server) = connect(&listener, &options());
        for end in [&client, &server] {
            end.set_recv_timeout(BRIEF);
            fails(end.recv(), ErrorKind::TimedOut, "receive from");
        }
        assert_eq!(open() - before, 2 * 3, "{}", device.name);
        client.as_fd();
        assert_eq!(open() - before, 2 * 3 + 1);
    }
}

#[test]
#[cfg(feature = "tokio")]
fn an_async_connection_holds_three() {
    for device in devices() {
        block_on(async {
            let (_first, before) = (task_pair(&device, &options()).await, open());
            let [client, server] = task_pair(&device, &options()).await;
            tokio::try_join!(server.recv(), client.send(b"hi")).unwrap();
            assert_eq!(open() - before, 2 * 3, "{}", device.name);
        });
    }
}

#[test]
fn an_event_loop_that_can_get_no_descriptor_is_woken_at_intervals() {
    for device in devices() {
        let ((client, server), usual) = (pair(&device), getrlimit(Resource::Nofile));
        setrlimit(Resource::Nofile, Rlimit { current: Some(3), ..usual }).unwrap();
        server.as_fd();
        setrlimit(Resource::Nofile, usual).unwrap();
        for _ in 0..3 {
            assert!(now(server.try_recv()).is_none());
            client.send(b"wake up").unwrap();
            eventually("the message arrives", || readable(&server, PATIENCE) && now(server.try_recv()).is_some());
        }
    }
}

#[test]
fn each_of_many_sleeping_threads_is_woken() {
    for device in devices() {
        for has_event_loop in [false, true] {
            let (client, server) = pair_with(&device, &options().spin(std::time::Duration::ZERO));
            has_event_loop.then(|| server.as_fd());
            std::thread::scope(|scope| {
                for _ in 0..4 {
                    scope.spawn(|| (0..25).for_each(|_| server.send(&server.recv().unwrap().unwrap()).unwrap()));
                }
                for n in 0..50 {
                    (0..2).for_each(|_| client.send(&[n]).unwrap());
                    (0..2).for_each(|_| expect(&client, &[n]));
                }
            });
        }
    }
}
