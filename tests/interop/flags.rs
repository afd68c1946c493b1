//! The examples' command lines.

use crate::programs::Language::{C, Rust};
use crate::programs::assert_fails;

/// The flags that a usage text names.
fn flags(usage: &str) -> Vec<&str> {
    let words = usage.split([' ', '\t', '\n', '[', ']', '(', ',', '=']);
    words.filter(|word| word.starts_with("--") || word.starts_with('-') && word.len() == 2).collect()
}

#[test]
fn every_flag_of_the_c_programs_is_offered() {
    let pingpongs = ["rc_pingpong", "uc_pingpong", "ud_pingpong", "srq_pingpong"];
    for name in pingpongs.into_iter().chain(["rdma_server", "rdma_client", "rping", "udaddy", "mckey"]) {
        // The C programs have no -h, and answer it with their usage.
        let (original, port) = (C.run(name, "-h").stdout, Rust.run(name, "-h").success().stdout);
        assert!(flags(&original).len() >= 2, "{original}");
        for flag in flags(&original) {
            assert!(flags(&port).contains(&flag), "{name} lacks {flag}");
        }
    }
}

#[test]
fn a_wrong_command_line_is_explained() {
    for (name, flags, explanation) in [
        ("rc_pingpong", "-p 65536", "-p takes an unsigned 16-bit number, not \"65536\""),
        ("rc_pingpong", "-m 1000", "1000"),
        ("rc_pingpong", "-P", "--prefetch needs --odp"),
        ("rc_pingpong", "-d absent0", "absent0"),
        ("ud_pingpong", "-m 1024", "there is no flag -m"),
        ("srq_pingpong", "-q 9 -r 8", "--num-qp is 9"),
        ("rping", "-s -S 25", "-S is 25"),
        ("rping", "-v", "give -s or -c"),
        ("udaddy", "-C", "missing argument"),
        ("udaddy", "-f gid", "not GIDs"),
        ("mckey", "-s", "give -m or -M"),
        ("mckey", "-M ff12::1", "-M needs -b"),
    ] {
        assert_fails(Rust.run(name, flags), &[explanation]);
    }
}
