//! Bytes.

use std::io::{ErrorKind, IoSlice, IoSliceMut, Read, Write};

use rdma_verbs::Stream;

use crate::common::*;
use crate::support::{TestDevice, devices};

fn streams(device: &TestDevice) -> (Stream, Stream) {
    let (client, server) = pair(device);
    (client.into_stream(), server.into_stream())
}

fn read_all(mut reader: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
fn halves_send_and_receive_at_once_and_dropping_the_writer_ends_the_stream() {
    for device in devices() {
        let (client, server) = streams(&device);
        let (bytes, (reader, mut writer)) = (&pattern(1_000_003, 1), client.split());
        std::thread::scope(|scope| {
            scope.spawn(move || assert_eq!(std::io::copy(&mut &server, &mut &server).unwrap(), 1_000_003));
            scope.spawn(move || writer.write_all(bytes).unwrap());
            assert!(read_all(reader) == *bytes);
        });
    }
}

#[test]
fn vectored_calls_keep_the_order_of_unequal_slices() {
    for device in devices() {
        let (mut client, mut server) = streams(&device);
        for lens in [[1, 3, 0, 5], [500, 0, 3, 100], [5, 20_000, 30_000, 1]] {
            let parts = lens.map(|len| pattern(len, len as u8));
            let mut slices = parts.each_ref().map(|part| IoSlice::new(part));
            let mut slices = &mut slices[..];
            while !slices.is_empty() {
                let written = client.write_vectored(slices).unwrap();
                IoSlice::advance_slices(&mut slices, written);
            }
            let mut copies = [3, 2, 1, 0].map(|at| vec![0; lens[at]]);
            let mut slices = copies.each_mut().map(|copy| IoSliceMut::new(copy));
            let mut slices = &mut slices[..];
            while !slices.is_empty() {
                let read = server.read_vectored(slices).unwrap();
                IoSliceMut::advance_slices(&mut slices, read);
            }
            assert!(copies.concat() == parts.concat(), "{lens:?}");
        }
    }
}

#[test]
fn a_half_closed_stream_still_reads() {
    for device in devices() {
        let (mut client, mut server) = streams(&device);
        assert_eq!((client.write(&[]).unwrap(), client.read(&mut []).unwrap()), (0, 0));
        client.write_all(b"question").unwrap();
        client.shutdown().unwrap();
        io_fails(client.write(b"more"), ErrorKind::ConnectionReset, "has shut down");
        assert_eq!(read_all(&server), b"question");
        server.write_all(b"answer").unwrap();
        server.close().unwrap();
        assert_eq!(read_all(client), b"answer");
    }
}

#[test]
fn both_sides_can_make_many_short_writes_before_either_reads() {
    for device in devices() {
        let (client, server) = streams(&device);
        let bytes = pattern(1500, 3);
        let talk = |mut end: &Stream| {
            // Part of a write has been read when the rest is put aside.
            let mut first = [0];
            end.write_all(&bytes[..5]).and_then(|()| end.read_exact(&mut first)).unwrap();
            bytes[5..].chunks(5).for_each(|chunk| end.write_all(chunk).unwrap());
            end.shutdown().unwrap();
            assert_eq!([&first[..], &read_all(end)].concat(), bytes);
        };
        both(|| talk(&client), || talk(&server));
    }
}

#[test]
fn a_stream_reads_messages_as_bytes() {
    for device in devices() {
        let (client, server) = pair(&device);
        let bytes = pattern(400_000, 4);
        let send = || {
            client.send(&bytes[..10]).and_then(|()| client.send(&[])).unwrap();
            client.send(&bytes[10..200_000]).unwrap();
            client.send_from(&frozen(client.pd(), &bytes), 200_000..).unwrap();
            client.shutdown().unwrap();
        };
        assert!(both(send, || read_all(server.into_stream())).1 == bytes);
    }
}

#[test]
fn errors_have_the_kinds_of_sockets() {
    for device in devices() {
        let (mut client, mut server) = streams(&device);
        assert_eq!(server.try_read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
        server.set_read_timeout(BRIEF);
        io_fails(server.read(&mut [0]), ErrorKind::TimedOut, "cannot read from");
        client.set_write_timeout(BRIEF);
        io_fails(client.write_all(&[1; 200_000]), ErrorKind::TimedOut, "cannot write to");

        let (_reader, writer) = client.split();
        let failing = std::thread::spawn(move || {
            let _writer = writer;
            std::panic::resume_unwind(Box::new(()));
        });
        assert!(failing.join().is_err());
        server.set_read_timeout(PATIENCE);
        io_fails(server.read_to_end(&mut Vec::new()), ErrorKind::ConnectionReset, "without being closed");
    }
}
