//! Every kind of test, with the bytes verified.

use std::net::{Ipv4Addr, Ipv6Addr};

use super::*;

#[track_caller]
fn assert_verified(server: &Server, words: &str, sizes: &[u64], transfers: u64) -> Vec<Value> {
    let results = server.results(&format!("{words} --verify"));
    let found: Vec<_> =
        results.iter().map(|row| (row["size"].as_u64().unwrap(), number(&row["transfers"]) as u64)).collect();
    assert_eq!(found, sizes.iter().map(|&size| (size, transfers)).collect::<Vec<_>>(), "{words}");
    for row in &results {
        let times = ["min_ns", "median_ns", "p99_ns", "p999_ns", "max_ns"].map(|name| number(&row[name]));
        assert!(times[0] > 0.0 && times.is_sorted(), "{words}: {row}");
        assert!(row["verify"] == true && number(&row["cpu_ns_per_message"]) > 0.0, "{words}: {row}");
    }
    results
}

#[test]
fn latency_of_every_operation_says_what_it_shows() {
    for device in support::devices() {
        let server = Server::start(device.ip, "");
        for (op, meaning, inline) in
            [("send", "half_round_trip", true), ("write", "half_round_trip", true), ("read", "round_trip", false)]
        {
            let rows =
                assert_verified(&server, &format!("lat --op {op} --size 1,9001 --iters 40 --qps 3"), &[1, 9001], 40);
            assert_eq!(
                (&rows[0]["latency"], &rows[0]["inline"], &rows[1]["inline"]),
                (&meaning.into(), &inline.into(), &false.into())
            );
            // The rounds follow each other, so together they fit in the run.
            let round = number(&rows[0]["min_ns"]) * if op == "read" { 1.0 } else { 2.0 };
            assert!(40.0 * round <= 1e9 * number(&rows[0]["seconds"]), "{}", rows[0]);
            let stamped = has(&device, Features::TIMESTAMPS) && op != "write";
            assert!(rows[0]["clock"] == "host" || stamped);
        }
        assert_verified(&server, "lat --sleep --segments 3 --size 10 --signal 1 --iters 40", &[10], 40);
    }
}

#[test]
fn bandwidth_of_every_operation_in_one_and_both_directions() {
    for device in support::devices() {
        let server = Server::start(device.ip, "");
        for op in ["send", "write", "read"] {
            let rows =
                assert_verified(&server, &format!("bw --op {op} --size 3,70k --depth 4 --iters 50"), &[3, 71680], 50);
            let bytes = number(&rows[1]["bytes_per_second"]) * number(&rows[1]["seconds"]);
            assert!((bytes - 50.0 * 71680.0).abs() < 1.0, "{}", rows[1]);
            assert_verified(
                &server,
                &format!("bw --op {op} --size 999 --both --qps 3 --depth 5 --batch 2 --sleep --iters 100"),
                &[999],
                200,
            );
        }
    }
}

#[test]
fn depth_batch_and_signalling_never_stall_each_other() {
    for device in support::devices() {
        let server = Server::start(device.ip, "");
        for flags in [
            "--op send --depth 1 --both",
            "--op send --depth 7 --batch 5 --signal 7 --inline --both",
            "--op write --depth 8 --batch 8 --signal 3 --segments 5 --both",
        ] {
            assert_verified(&server, &format!("bw --size 23 --iters 101 --sleep {flags}"), &[23], 202);
        }
        // A run that ends by the clock stops between signalled messages, and the next must take up from there.
        let rows = server.results("bw --op send --size 64 --depth 32 --signal 31 --verify --sleep --runs 2..2");
        assert_eq!((&rows[0]["runs"], &rows[0]["lost"]), (&2.into(), &0.into()));
    }
}

#[test]
fn atomics_count_up_or_are_named_as_missing() {
    for device in support::devices() {
        let server = Server::start(device.ip, "");
        if has(&device, Features::ATOMICS) {
            assert_verified(&server, "lat --op atomic --qps 2 --iters 40", &[8], 40);
            assert_verified(&server, "bw --op atomic --qps 2 --both --depth 8 --sleep --iters 100", &[8], 200);
        } else {
            assert_fails(&server.run("lat --op atomic"), &[&device.name, "has no atomics"]);
        }
    }
}

#[test]
fn unreliable_transports_work_or_are_named_as_missing() {
    for device in support::devices() {
        let server = Server::start(device.ip, "");
        if !has(&device, Features::UNRELIABLE) {
            assert_fails(&server.run("lat --transport ud"), &[&device.name, "has no UD"]);
            continue;
        }
        assert_verified(&server, "lat --transport uc --op write --size 5000 --iters 20", &[5000], 20);
        assert_verified(&server, "lat --transport ud --size 8,1k --sleep --iters 20", &[8, 1024], 20);
        for flags in ["uc --op send", "uc --op write", "ud --op send --segments 2"] {
            let rows = assert_verified(
                &server,
                &format!("bw --size 1k --depth 8 --both --sleep --iters 99 --transport {flags}"),
                &[1024],
                198,
            );
            assert_eq!(rows[0]["lost"], 0);
        }
        assert_fails(&server.run("lat --transport ud --mtu 512 --size 513"), &["more than a datagram holds", "512"]);
    }
}

#[test]
fn limits_of_the_device_are_refused_in_the_words_of_the_flags() {
    for device in support::devices() {
        let (server, context) = (Server::start(device.ip, ""), Context::open(&device.name).unwrap());
        assert_fails(&server.run("lat --inline --size 64k"), &["--size 65536", &device.name, "inline"]);
        let most = context.capabilities().max_sge_rd;
        assert_fails(&server.run(&format!("bw --op read --segments {}", most + 1)), &["--segments", &most.to_string()]);
    }
}

#[test]
fn one_server_takes_rdma_cm_and_tcp_clients_on_every_device() {
    let mut server = Server::start(Ipv4Addr::UNSPECIFIED.into(), "");
    for device in support::devices() {
        server.address.set_ip(device.ip);
        let path = |flags: &str| {
            let document =
                json(&server.run(&format!("bw --verify --sleep --depth 2 -n 9 --warmup 0 --json {flags}")).success());
            assert_eq!(
                (&document["device"], &document["remote_device"]),
                (&(&*device.name).into(), &(&*device.name).into())
            );
            (document["connection"].as_str().unwrap().to_owned(), number(&document["mtu"]))
        };
        assert_eq!(path(&format!("--device {}", device.name)).0, "rdma_cm");
        if has(&device, Features::CONNECT_BY_HAND) {
            assert_eq!(path("--tcp --mtu 512"), ("tcp".into(), 512.0));
            assert_eq!(path("--mtu 1k"), ("rdma_cm".into(), 1024.0));
            assert_fails(&server.run("lat --gid-index 99"), &["no GID at index 99"]);
        } else {
            assert_fails(&server.run("lat --tcp"), &[&device.name, "only through rdma_cm", "--tcp"]);
            assert_fails(&server.run("lat --mtu 1k"), &[&device.name, "only through rdma_cm", "--mtu"]);
        }
    }
}

#[test]
fn tcp_needs_no_address_on_the_rdma_port_and_the_server_matches_the_gid() {
    let server = Server::start(Ipv4Addr::LOCALHOST.into(), "");
    for TestDevice { name, .. } in by_hand_devices() {
        let gids = Context::open(&name).unwrap().gids(1).unwrap();
        for index in gids.iter().filter(|entry| entry.is_routable()).map(|entry| entry.index) {
            let flags =
                format!("--tcp -d {name} --remote-device {name}:1 -x {index} --verify --sleep -n 5 --warmup 0 --json");
            let document = json(&run(&format!("lat localhost:{} {flags}", server.address.port())).success());
            assert_eq!(document["results"][0]["transfers"], 5);
        }
        assert_fails(&server.run("lat --tcp --remote-device none9"), &["the other end reports", "none9", &name]);
    }
}

#[test]
fn ipv6_works() {
    for ip in support::devices().iter().filter_map(TestDevice::ipv6) {
        // No socket can be bound to one of the model's.
        let mut server = Server::start(if support::on_model() { Ipv6Addr::UNSPECIFIED } else { ip }.into(), "");
        server.address.set_ip(ip.into());
        server.assert_still_serves();
    }
}

#[test]
fn runs_repeat_until_the_interval_is_narrow_or_say_that_it_is_not() {
    let server = Server::start(support::devices()[0].ip, "");
    let row = &server.results("lat --confidence 50,1000 --runs 3..9")[0];
    assert_eq!((&row["runs"], &row["converged"], &row["confidence_percent"]), (&3.into(), &true.into(), &50.0.into()));
    let finished = server.run("bw --size 4k --confidence 99,0.0000001 --runs 2..3 --json").success();
    let row = &json(&finished)["results"][0];
    assert!(row["runs"] == 3 && row["converged"] == false && number(&row["margin_percent"]) > 0.0, "{row}");
    assert!(finished.stderr.contains("not reached at 4 KiB"), "{finished:?}");
}

#[test]
fn a_passive_server_spends_less_than_a_polling_client_unless_it_spins() {
    for device in support::devices() {
        let server = Server::start(device.ip, "");
        let row = &server.results("lat --op read --duration 300ms")[0];
        assert!(number(&row["seconds"]) >= 0.3 && row["margin_percent"].is_null(), "{row}");
        assert!(number(&row["remote_cpu_ns_per_message"]) < number(&row["cpu_ns_per_message"]) / 2.0, "{row}");
    }
    // A thread that spins never gives up its CPU of its own accord, so it is always runnable.
    let mut server = Server::start(support::devices()[0].ip, "");
    let _client = server.start_client("bw --op read --depth 1 --size 64 --remote-spin --duration 1h");
    let tasks = format!("/proc/{}/task", server.process.id());
    let mut running = 0;
    server.process.wait_until("its client's thread to keep running", PATIENCE, |_| {
        let stats =
            std::fs::read_dir(&tasks).unwrap().map(|task| std::fs::read_to_string(task.unwrap().path().join("stat")));
        running = if stats.flatten().any(|stat| stat.contains("(client) R")) { running + 1 } else { 0 };
        running == 10
    });
}

#[test]
fn both_ends_are_pinned_where_asked() {
    let allowed = |task: &std::path::Path| {
        let status = std::fs::read_to_string(task.join("status")).unwrap();
        status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap().trim().to_owned()
    };
    let ours = allowed("/proc/self".as_ref());
    let (first, last) = (ours.split([',', '-']).next().unwrap(), ours.rsplit([',', '-']).next().unwrap());
    let mut server = Server::start(support::devices()[0].ip, "");
    let client = server.start_client(&format!("lat --duration 1h --cpu {first} --remote-cpu {last}"));
    assert_eq!(allowed(format!("/proc/{}", client.id()).as_ref()), first);
    let threads = std::fs::read_dir(format!("/proc/{}/task", server.process.id())).unwrap();
    assert_eq!(threads.map(|thread| allowed(&thread.unwrap().path())).collect::<Vec<_>>(), [&ours, last]);
    drop(client);
    assert_fails(&server.run("lat --remote-cpu 9999"), &["the other end reports", "CPU 9999"]);
}
