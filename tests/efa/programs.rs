//! Programs of rdma-core and perftest, which know nothing of the model, run on its EFA devices.

use std::process::Command;

use crate::support::model::on_efa;
use crate::support::pair::PATIENCE;
use crate::support::{Child, Finished, fresh_port, listens_on_tcp, run};

/// Runs a server on `efa_0` and a client on `efa_1`, which meet over TCP.
fn meet(words: &str) -> [Finished; 2] {
    let ((program, flags), port) = (words.split_once(' ').unwrap(), fresh_port());
    let command = |rest: &str| {
        let mut command = Command::new(program);
        command.args(format!("{flags} -p {port} {rest}").split(' '));
        command
    };
    let mut server = Child::spawn(&mut command("-d efa_0"));
    server.wait_until("its listening socket", PATIENCE, |_| listens_on_tcp(port));
    [run(&mut command("-d efa_1 127.0.3.1"), PATIENCE).success(), server.wait(PATIENCE).success()]
}

#[test]
fn ud_pingpong_passes() {
    on_efa(|| {
        for flags in ["-s 4096", "-e"] {
            // With -c the server checks what arrived.
            for end in meet(&format!("ibv_ud_pingpong -g 0 -c -n 100 {flags}")) {
                assert!(end.stdout.contains("100 iters in") && !end.stdout.contains("invalid data"), "{end:?}");
            }
        }
    });
}

#[test]
fn perftests_srd_tests_pass() {
    on_efa(|| {
        for (test, size) in [("send_lat", "2"), ("send_bw", "8192"), ("read_lat", "2"), ("read_bw", "200000")] {
            let [client, _] = meet(&format!("ib_{test} -c SRD -x 0 -F -n 50 -s {size}"));
            let is_result = |line: &str| line.split_whitespace().take(2).eq([size, "50"]);
            assert!(client.stdout.lines().any(is_result), "{client:?}");
        }
    });
}
