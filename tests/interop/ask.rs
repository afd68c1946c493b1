//! The program that `docs/porting.md` ports does the same before and after.

use std::process::{self, Command};

use rdma_verbs::{CmId, Op};

use crate::support::pair::{End, PATIENCE, bytes};
use crate::support::{Child, TestDevice, devices, example, run};
use crate::turns::Side;

/// Answers one `program`, and returns what it asked and what it printed.
fn answer(device: &TestDevice, mut program: Command) -> (Vec<u8>, String) {
    let address = device.fresh_address();
    let listener = CmId::listening(address).unwrap();
    program.args([&device.ip.to_string(), &address.port().to_string(), "What is it?"]);
    let client = Child::spawn(&mut Side::Client.give_to(device, program));
    let request = listener.next_request(PATIENCE);
    let mut end = End::new(request.unwrap_or_else(|error| panic!("{error}: {}", client.stderr())), |qp| qp);
    end.qp.recv(end.buf(&[0; 256]), 0).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            Side::Server.take(device);
            end.id.accept(&end.qp, &[], PATIENCE).unwrap();
        });
    });
    let question = end.done();
    assert_eq!(question.op(), Op::Recv);
    end.qp.send(b"The same wire.", 0).unwrap();
    // The C program's `rdma_disconnect` waits for this side's.
    end.id.wait_disconnected(PATIENCE).unwrap();
    drop(end);
    (bytes(&question), client.wait(PATIENCE).success().stdout)
}

#[test]
fn ask_sends_and_prints_the_same_in_c_and_in_rust() {
    let original = std::env::temp_dir().join(format!("ask-{}", process::id()));
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/ask/ask.c");
    let mut cc = Command::new("cc");
    run(cc.args(["-Wall", "-Werror", source, "-lrdmacm", "-libverbs", "-o"]).arg(&original), 4 * PATIENCE).success();
    for device in devices() {
        for program in [Command::new(&original), example("ask")] {
            let name = format!("{program:?}");
            let expected = (b"What is it?".to_vec(), "The same wire.\n".to_owned());
            assert_eq!(answer(&device, program), expected, "{name} on {}", device.name);
        }
    }
    std::fs::remove_file(original).unwrap();
}
