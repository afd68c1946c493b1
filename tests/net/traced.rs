//! The events of the feature `tracing`.

use std::fmt::{Debug, Write};
use std::sync::{Arc, Mutex};

use tracing::Subscriber;
use tracing::field::Field;

use crate::common::*;
use crate::support::devices;
use crate::support::traced::subscriber;

/// Keeps the events of connections as lines of text.
#[derive(Default)]
struct Log(Arc<Mutex<Vec<String>>>);

impl Log {
    fn subscriber(&self) -> impl Subscriber + use<> {
        let lines = self.0.clone();
        subscriber("rdma_verbs::net", move |event| {
            let mut line = event.metadata().level().to_string();
            event.record(&mut |field: &Field, value: &dyn Debug| write!(line, " {field}={value:?}").unwrap());
            lines.lock().unwrap().push(line);
        })
    }

    /// Checks that each event since the last call has the words for it, and that there are no others.
    #[track_caller]
    fn has(&self, expected: &[&[&str]]) {
        let lines = std::mem::take(&mut *self.0.lock().unwrap());
        let matches = lines.iter().zip(expected).all(|(line, words)| words.iter().all(|word| line.contains(word)));
        assert!(matches && lines.len() == expected.len(), "{lines:#?}");
    }
}

/// The server is accepted on another thread, which has no subscriber.
#[test]
fn opening_ending_and_failing_are_reported_and_messages_are_not() {
    // While there is only one subscriber, tracing turns an event off for good if a thread without one meets it first.
    let _second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
    for device in devices() {
        let log = Log::default();
        let _subscribed = tracing::subscriber::set_default(log.subscriber());
        let (client, server) = pair(&device);
        let peer = &client.peer_addr().to_string();
        log.has(&[&["DEBUG", "connection open", peer, &device.name]]);
        client.send(b"unseen").unwrap();
        expect(&server, b"unseen");
        log.has(&[]);
        client.close().unwrap();
        log.has(&[&["sending ends", "Closed"], &["DEBUG", "connection closed", peer]]);
        assert!(server.recv().unwrap().is_none());
        assert!(log.0.lock().unwrap()[0].contains("the peer's sending ends"));
        drop(server);
        assert!(log.0.lock().unwrap().drain(..).all(|line| line.starts_with("DEBUG")));

        let (client, server) = pair(&device);
        server.abort().unwrap();
        client.recv().unwrap_err();
        log.has(&[&["connection open"], &["WARN", "aborted"], &["WARN", "connection failed", "without being closed"]]);
    }
}
