//! Feeds bytes to the parser of the transfer engine's control channel. It needs no device.
//!
//! Nothing may panic or overflow. What parses must survive encoding, must not depend on where the input was cut, and
//! must be safe to act on: an offer lies within its pool, and text is printable.

#![no_main]
#![allow(dead_code, reason = "the crate's private module is compiled in whole")]

#[path = "../../src/transfer/wire.rs"]
mod wire;

mod error {
    pub use rdma_verbs::{Error, ErrorKind, Result};
}

use wire::{Frame, MAX_FRAME, MAX_NICS, Report};

fn check(frame: &Frame) {
    let is_printable = |text: &str| text.bytes().all(|byte| (b' '..=b'~').contains(&byte));
    match frame {
        Frame::Hello { nics, .. } | Frame::Welcome { nics, .. } => {
            assert!(nics.len() <= MAX_NICS && nics.iter().all(|nic| is_printable(&nic.name)));
        }
        Frame::Close { reason: text }
        | Frame::Down { failure: Some(text), .. }
        | Frame::Release { report: Report { failure: Some(text), .. }, .. } => assert!(is_printable(text)),
        Frame::Offer(terms) => {
            assert!(terms.runs.iter().all(|run| run.start < run.end && run.end <= terms.pool_len));
            assert!(terms.runs.iter().map(|run| run.end - run.start).sum::<usize>() > 0);
            assert!(terms.keys.iter().all(|key| key.addr.checked_add(terms.pool_len as u64).is_some()));
        }
        _ => {}
    }
    let mut encoded = Vec::new();
    frame.encode(&mut encoded);
    assert_eq!(Frame::decode(&mut &encoded[..], MAX_FRAME).unwrap().as_ref(), Some(frame));
    assert_eq!(Frame::decode(&mut &encoded[..encoded.len() - 1], MAX_FRAME).unwrap(), None);
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Once as a stream, and once as the inside of one frame, whose length the fuzzer then need not find.
    let framed = [&(bytes.len() as u32).to_be_bytes()[..], bytes].concat();
    for mut input in [bytes, &framed] {
        while let Ok(Some(frame)) = Frame::decode(&mut input, MAX_FRAME) {
            check(&frame);
        }
    }
});
