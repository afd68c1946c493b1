//! `--direct`.

use super::*;

const BRIEF: &str = "--direct --verify --size 100 --iters 40 --warmup 0";

fn path_of(device: &TestDevice) -> &'static str {
    if has_direct_path(device) { "direct" } else { "provider" }
}

#[test]
fn each_end_says_which_path_it_got() {
    for device in support::devices() {
        let (server, path) = (Server::start(device.ip, ""), path_of(&device));
        let uc = if has(&device, Features::UNRELIABLE) { "--transport uc" } else { "" };
        for test in ["lat --sleep", "bw --op read --qps 2 --depth 8 --batch 4", &format!("lat --sleep {uc}")] {
            let document = json(&server.run(&format!("{test} {BRIEF} --json")).success());
            assert!(document["data_path"] == path && document["remote_data_path"] == path, "{document}");
            assert_eq!(document["results"][0]["transfers"], 40);
        }
        let table = server.run("lat --direct --sleep --iters 5 --warmup 0").success().stdout;
        assert_eq!(table.matches(&format!("{} ({path} path)", device.name)).count(), 2, "{table}");
        let csv = server.run(&format!("bw --sleep {BRIEF} --csv")).success().stdout;
        assert!(csv.contains(",data_path,remote_data_path,") && csv.contains(&format!(",{path},{path},")), "{csv}");
    }
}

#[test]
fn a_released_server_stays_on_the_provider() {
    for device in support::devices() {
        let server = Server::start_with(support::released("rverbs"), device.ip, "");
        let finished = server.run(&format!("bw --op send --sleep {BRIEF} --json")).success();
        let document = json(&finished);
        assert!(document["data_path"] == path_of(&device) && document["remote_data_path"] == "provider", "{document}");
        assert!(finished.stderr.contains("too old for --direct"), "{finished:?}");
    }
}

#[test]
fn datagrams_are_refused_before_connecting() {
    for device in support::devices() {
        let server = Server::start(device.ip, "");
        assert_fails(
            &server.run("lat --direct --transport UD"),
            &["the direct path serves RC, UC and SRD, and not UD"],
        );
        assert!(!server.process.stderr().contains("left"), "{}", server.process.stderr());
    }
}
