//! The model refuses what a card would. `rings.c` plants each fault in an entry of its own making.

use std::process::Command;

use crate::support::pair::PATIENCE;
use crate::support::{Finished, model, run};

fn with_planted_faults(test: impl FnOnce(&dyn Fn(&str) -> Finished)) {
    let folder = tempfile::tempdir().unwrap();
    let (source, program) = (concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mlx5/rings.c"), folder.path().join("rings"));
    let flags = ["-fsanitize=address", "-static-libasan", "-rdynamic", "-libverbs", "-lmlx5", "-o"];
    run(Command::new("cc").arg(source).args(flags).arg(&program), 4 * PATIENCE).success();
    // The shell hides the program's own end, so that a failure is the model's verdict.
    let script = "ASAN_OPTIONS=detect_leaks=0 \"$0\" $1; true";
    test(&|fault| run(model::command("sh").args(["-c", script]).arg(&program).arg(fault), PATIENCE));
}

#[test]
fn a_wrong_key_right_or_bound_is_an_error_completion_and_moves_no_byte() {
    with_planted_faults(|plant| {
        for (fault, fate) in [
            ("none", "success, 100 bytes"),
            ("lkey", "local protection error, 0 bytes"),
            ("domain", "local protection error, 0 bytes"),
            ("zero", "local length error, 0 bytes"),
            ("rkey", "remote access error, 0 bytes"),
            ("right", "remote access error, 0 bytes"),
            ("bound", "remote access error, 0 bytes"),
        ] {
            assert_eq!(plant(fault).success().stdout.lines().last(), Some(fate), "{fault}");
        }
    });
}

#[test]
fn an_entry_that_no_card_would_take_fails_the_run() {
    with_planted_faults(|plant| {
        for (fault, reason) in [
            ("index", "it carries another index"),
            ("number", "it carries another queue pair's number"),
            ("opcode", "its transport has no such opcode"),
            ("short", "it is too short for its opcode"),
            ("long", "it reaches past the doorbell record"),
            ("inline", "its size does not match that of its inline data"),
            ("slots", "the doorbell record overruns the ring"),
            ("poisoned", "which are freed or out of bounds"),
            ("unmapped", "which are no longer mapped"),
        ] {
            let ended = plant(fault);
            // With "slots", the card may come to the first slot only after it has been written again.
            let named = ended.stderr.contains(reason) || fault == "slots" && ended.stderr.contains("another index");
            assert!(ended.status.code() == Some(1) && named && ended.stdout.is_empty(), "{fault}: {ended:?}");
        }
    });
}
