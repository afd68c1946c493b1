//! The values that peers exchange, against fixed bytes.

use rdma_verbs::*;

use crate::support::pair::*;

#[test]
fn a_remote_slice_has_a_fixed_encoding() {
    let slice = RemoteSlice::new(0x1112_1314_1516_1718, 0x2122_2324_2526_2728, 0x3132_3334).unwrap();
    let encoded = *b"\x01\0\0\0\x31\x32\x33\x34\x11\x12\x13\x14\x15\x16\x17\x18\x21\x22\x23\x24\x25\x26\x27\x28";
    assert_eq!(slice.to_bytes(), encoded);
    assert_eq!(RemoteSlice::from_bytes(&[&encoded[..], &[0; 32]].concat()).unwrap(), slice);
    fails(RemoteSlice::from_bytes(&encoded[..23]), ErrorKind::Protocol, &["24 bytes", "23"]);
    fails(RemoteSlice::from_bytes(&[2; 24]), ErrorKind::Protocol, &["version 1"]);
    let wrapping = [&encoded[..8], &[0xff; 16]].concat();
    fails(RemoteSlice::from_bytes(&wrapping), ErrorKind::OutOfBounds, &["address space"]);
}

#[test]
fn a_remote_slice_is_cut_in_64_bits_and_within_its_bounds() {
    let whole = RemoteSlice::new(0x1000, 6 << 30, 5).unwrap();
    assert_eq!(whole.slice(5 << 30..).unwrap(), RemoteSlice::new(0x1_4000_1000, 1 << 30, 5).unwrap());
    assert_eq!(whole.slice(1..=1).unwrap(), RemoteSlice::new(0x1001, 1, 5).unwrap());
    assert!(whole.slice(6 << 30..).unwrap().is_empty());
    fails(whole.slice(..=6 << 30), ErrorKind::OutOfBounds, &["0..6442450945", "6442450944 bytes"]);
    fails(whole.slice(..=usize::MAX), ErrorKind::OutOfBounds, &["does not lie within"]);
    fails(whole.slice(7 << 30..), ErrorKind::OutOfBounds, &["does not lie within"]);
}

#[test]
fn an_endpoint_has_a_fixed_encoding() {
    let mut endpoint = Endpoint::new(0x11_1213, 0x21_2223, 0x3132, Some(Gid(*b"0123456789abcdef")));
    (endpoint.mtu, endpoint.read_depth) = (Mtu::B1024, 16);
    let encoded = *b"\x01\x03\x10\0\0\x11\x12\x13\0\x21\x22\x23\x31\x32\x00\x000123456789abcdef";
    assert_eq!(endpoint.to_bytes(), encoded);
    assert_eq!(Endpoint::from_bytes(&encoded).unwrap(), endpoint);
    endpoint.gid = None;
    assert_eq!(Endpoint::from_bytes(&endpoint.to_bytes()).unwrap(), endpoint);

    fails(Endpoint::from_bytes(&encoded[..31]), ErrorKind::Protocol, &["32 bytes", "31"]);
    for (at, value, word) in [(0, 2, "version 1"), (1, 0, "range"), (1, 6, "range"), (4, 1, "range"), (8, 1, "range")] {
        let mut damaged = encoded;
        damaged[at] = value;
        fails(Endpoint::from_bytes(&damaged), ErrorKind::Protocol, &[word]);
    }
}

#[test]
fn an_mtu_is_one_of_five_sizes() {
    assert_eq!([256, 1024, 4096].map(|size| Mtu::from_bytes(size).unwrap()), [Mtu::B256, Mtu::B1024, Mtu::B4096]);
    fails(Mtu::from_bytes(1500), ErrorKind::InvalidInput, &["1500", "1024"]);
}

#[test]
fn a_rate_is_one_of_infinibands_speeds() {
    assert_eq!(Rate::from_megabits(40_000).map(|rate| (rate.as_raw(), rate.megabits())), Some((7, Some(40_000))));
    assert_eq!(
        (Rate::from_megabits(1234), Rate::from_megabits(u32::MAX), Rate::UNLIMITED.megabits()),
        (None, None, None)
    );
}
