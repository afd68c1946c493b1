//! `rverbs` on EFA.

use std::process::Command;

use serde_json::Value;

use crate::support::model::on_efa;
use crate::support::pair::PATIENCE;
use crate::support::{Child, Finished, fresh_port, listens_on_tcp, run};
use crate::{has_rings, has_write, order, pair};

fn command(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rverbs"));
    command.args(words.split(' '));
    command
}

fn rverbs(words: &str) -> Finished {
    run(&mut command(words), PATIENCE)
}

/// A server, and its address.
pub fn serve() -> (Child, String) {
    let port = fresh_port();
    let address = format!("127.0.3.1:{port}");
    let mut server = Child::spawn(&mut command(&format!("serve {address}")));
    server.wait_until("its listening socket", PATIENCE, |_| listens_on_tcp(port + 1));
    (server, address)
}

#[test]
fn info_names_the_protocol_and_its_limits() {
    on_efa(|| {
        let document: Value = serde_json::from_str(&rverbs("info --json").success().stdout).unwrap();
        let device = &document["devices"][0];
        assert_eq!([&device["protocol"], &device["ports"][0]["link_layer"]], ["efa", "efa"]);
        assert_eq!(device["limits"]["max_one_sided"], 1 << 30);
        assert!(device["features"].as_array().unwrap().contains(&"scalable".into()));
    });
}

#[test]
fn doctor_tries_what_the_device_has() {
    on_efa(|| {
        let operations = if has_write(&mut pair()[0]) { "by SEND, WRITE and READ," } else { "by SEND and READ," };
        order("set efa_0 guid 0");
        let report = rverbs("doctor -d efa_0").success().stdout;
        assert!(report.contains(operations) && report.contains("neither RC nor rdma_cm"), "{report}");
        order("set efa_1 timeouts 1");
        let report = rverbs("doctor -d efa_1").stdout;
        assert!(report.contains("FAULT") && report.contains("security group"), "{report}");
    });
}

#[test]
fn lat_and_bw_choose_srd_and_verify_their_bytes() {
    on_efa(|| {
        let ((_server, address), writes) = (serve(), has_write(&mut pair()[0]));
        for (test, flags, transport) in [
            ("lat", "-n 100", "srd"),
            ("lat", "-n 100 --op read --sleep", "srd"),
            ("lat", "-n 100 --op write --size 8,200k", "srd"),
            ("lat", "-n 100 --transport ud", "ud"),
            ("bw", "-n 2000 --op send --both --qps 2 --segments 2", "srd"),
            ("bw", "-n 2000 --op read --size 1k --batch 8", "srd"),
            ("bw", "-n 2000 --op write --size 1k --both --depth 16", "srd"),
            ("bw", "-n 500 --transport ud --depth 8", "ud"),
            ("bw", "-n 200", "srd"),
            ("lat", "-n 100 --sleep --direct", "srd"),
            ("bw", "-n 2000 --op read --size 1k --batch 32 --direct", "srd"),
        ] {
            let end = rverbs(&format!("{test} {address} -d efa_1 --warmup 10ms --verify --json {flags}"));
            if flags.contains("write") && !writes {
                assert!(end.stderr.contains("has no WRITE") && end.stderr.contains("rdma-core 46"), "{end:?}");
                continue;
            }
            let document: Value = serde_json::from_str(&end.success().stdout).unwrap();
            assert_eq!(document["results"][0]["transport"], transport, "{document}");
            let path = if has_rings() { "direct" } else { "provider" };
            let paths = [&document["data_path"], &document["remote_data_path"]];
            assert!(!flags.contains("direct") || paths == [path; 2], "{document}");
        }
        for (flags, why) in
            [("--transport rc", "--transport srd"), ("--op send --size 9k", "8928"), ("--signal 4", "--signal")]
        {
            let end = rverbs(&format!("bw {address} {flags}"));
            assert!(end.stderr.contains(why), "{end:?}");
        }
    });
}

#[test]
fn transfer_verifies_pages_over_both_devices() {
    on_efa(|| {
        let mut server = Child::spawn(&mut command("transfer --listen 127.0.0.1:0 --device efa_0,efa_1"));
        server.wait_for_output("\n", PATIENCE);
        let address = server.stdout().trim().strip_prefix("listening on ").unwrap().to_owned();
        let end = rverbs(&format!("transfer {address} --device efa_2,efa_3 --pages 600 -D 100ms --verify --json"));
        let report: Value = serde_json::from_str(&end.success().stdout).unwrap();
        let bytes =
            Vec::from_iter(report["paths"].as_array().unwrap().iter().map(|path| path["bytes"].as_u64().unwrap()));
        assert!(bytes.len() == 2 && !bytes.contains(&0), "{report}");
        assert_eq!(bytes.iter().sum::<u64>(), report["transfers"].as_u64().unwrap() * 600 * (16 << 10));
    });
}
