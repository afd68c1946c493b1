//! What the program prints.

use std::fs;

use super::*;

#[test]
fn the_table_is_aligned_and_has_histograms_and_a_plot() {
    let server = Server::start(support::devices()[0].ip, "");
    let plot = std::env::temp_dir().join(format!("rverbs-{}.svg", std::process::id()));
    let finished = server
        .run(&format!("lat --op write -s 1k..4k -n 50 --warmup 0 --histogram --plot {}", plot.display()))
        .success();
    assert_eq!(finished.stderr, "", "there is no progress bar without a terminal");
    let [heading, speed, costs, histograms @ ..] = &finished.stdout.split("\n\n").collect::<Vec<_>>()[..] else {
        panic!("{finished:?}")
    };
    assert!(heading.starts_with("WRITE latency over RC") && heading.contains("half of a round trip"), "{heading}");
    for table in [speed, costs] {
        let widths: Vec<_> = table.lines().map(|line| line.chars().count()).collect();
        assert_eq!(widths, [widths[0]; 5], "{table}");
    }
    assert_eq!(histograms.len(), 3);
    for histogram in histograms {
        let counts =
            histogram.lines().skip(2).map(|line| line.split_whitespace().nth(2).unwrap().parse::<u64>().unwrap());
        assert_eq!(counts.sum::<u64>(), 50, "{histogram}");
    }
    let svg = fs::read_to_string(&plot).unwrap();
    fs::remove_file(&plot).unwrap();
    assert!(svg.starts_with("<svg") && svg.contains("WRITE latency over RC") && svg.contains("2 KiB"), "{svg}");
    assert_eq!(svg.matches("<circle").count(), 3 * 5, "three sizes on five lines");
    assert_fails(&server.run("lat --plot /nonexistent/plot.svg"), &["cannot write /nonexistent/plot.svg"]);
}

#[test]
fn everything_for_people_fits_in_100_columns() {
    let server = Server::start(support::devices()[0].ip, "");
    for (test, names) in [
        ("lat --verify --histogram --runs 2..2 --confidence 99,0.001", "min median p99 p99.9 max inline"),
        ("bw --op send --both --qps 2 --depth 8 --batch 2 --segments 2 --remote-spin --verify -s 100001 -n 8", "bits"),
    ] {
        let Finished { stdout, stderr, .. } = server.run(&format!("{test} --warmup 0")).success();
        assert!(stdout.lines().chain(stderr.lines()).all(|line| line.chars().count() <= 100), "{stdout}{stderr}");
        for name in names.split(' ').chain(["size", "transfers", "time", "throughput", "±", "rate", "CPU", "CPU/msg"])
        {
            assert!(stdout.split_whitespace().any(|word| word == name), "{name} in {stdout}");
        }
    }
}

#[test]
fn csv_and_json_have_the_documented_fields() {
    let server = Server::start(support::devices()[0].ip, "");
    let csv = server.run("bw -s 1,2 -n 10 --warmup 0 --csv").success().stdout;
    let rows: Vec<Vec<_>> = csv.lines().map(|line| line.split(',').collect()).collect();
    let column = |name| {
        rows[1..].iter().map(|row| row[rows[0].iter().position(|found| *found == name).unwrap()]).collect::<Vec<_>>()
    };
    assert_eq!(
        [column("schema"), column("size"), column("transfers"), column("interrupted")],
        [["1"; 2], ["1", "2"], ["10"; 2], ["false"; 2]]
    );

    let document = json(&server.run("bw -n 10 --warmup 0 --json").success());
    let keys = [&document, &document["results"][0]].into_iter().flat_map(|object| object.as_object().unwrap().keys());
    let (mut in_json, mut in_csv): (Vec<_>, _) = (keys.filter(|key| *key != "results").collect(), rows[0].clone());
    in_json.sort();
    in_csv.sort();
    assert_eq!(in_json, in_csv);
    let manual = include_str!("../../docs/rverbs.md");
    assert_eq!(in_csv.into_iter().find(|name| !manual.contains(&format!("`{name}`"))), None);
}

#[test]
fn a_terminal_gets_a_progress_bar() {
    let server = Server::start(support::devices()[0].ip, "");
    let client = server.client("lat --runs 2..2 --warmup 0");
    let line = [client.get_program()].into_iter().chain(client.get_args()).collect::<Vec<_>>().join(" ".as_ref());
    let mut terminal = Command::new("script");
    terminal
        .env("TERM", "xterm")
        .env("SHELL", "/bin/sh")
        .args(["--quiet", "--return", "--command"])
        .arg(line)
        .arg("/dev/null");
    let shown = support::run(&mut terminal, PATIENCE).success().stdout;
    assert!(shown.contains("64 B: run 1") && shown.contains('█') && shown.contains("median"), "{shown}");
}

#[test]
fn ctrl_c_prints_what_was_measured() {
    for (device, test) in
        support::devices().iter().zip(["lat --iters 1G", "bw --op send --both --duration 1h"].iter().cycle())
    {
        let mut server = Server::start(device.ip, "");
        let mut client = server.start_client(&format!("{test} --size 64,128 --json"));
        client.signal(libc::SIGINT);
        let finished = client.wait(PATIENCE);
        assert_eq!(finished.status.code(), Some(130), "{finished:?}");
        let results = &json(&finished)["results"];
        assert!(
            results[0]["interrupted"] == true && number(&results[0]["transfers"]) > 0.0 && results[1].is_null(),
            "{results}"
        );
        server.expect_log("left after 1 test", 1);
    }
}

#[test]
fn info_shows_each_devices_address_and_capabilities() {
    let (document, text) = (json(&run("info --json").success()), run("info").success().stdout);
    assert_eq!(document["schema"], 1);
    for device in support::devices() {
        let shown = document["devices"].as_array().unwrap().iter().find(|shown| shown["name"] == *device.name).unwrap();
        assert_eq!(shown["limits"]["max_sge_rd"], Context::open(&device.name).unwrap().capabilities().max_sge_rd);
        assert_eq!(shown["features"].as_array().unwrap().contains(&"atomics".into()), has(&device, Features::ATOMICS));
        let mut gids = shown["ports"].as_array().unwrap().iter().flat_map(|port| port["gids"].as_array().unwrap());
        let gid =
            gids.find(|gid| gid["addresses"].as_array().unwrap().contains(&device.ip.to_string().into())).unwrap();
        let line = text.lines().find(|line| line.contains(gid["gid"].as_str().unwrap())).unwrap();
        assert!(line.contains(gid["interface"].as_str().unwrap()) && line.contains(&device.ip.to_string()), "{line}");
    }
}

#[test]
fn bash_completes_a_flag() {
    let script = run("completions bash").success().stdout;
    let complete = "COMP_WORDS=(rverbs lat --hist); COMP_CWORD=2; _rverbs rverbs --hist lat; echo $COMPREPLY";
    let finished = support::run(Command::new("bash").arg("-c").arg(script + complete), PATIENCE);
    assert_eq!(finished.success().stdout, "--histogram\n");
}

#[test]
fn failures_exit_non_zero_and_leave_standard_output_empty() {
    for device in support::devices() {
        let finished = run(&format!("lat {} --json", device.fresh_address()));
        assert_fails(&finished, &["nobody listens"]);
        assert_eq!(finished.stdout, "");
    }
    let finished = run("bw localhost --size 4x");
    assert!(finished.status.code() == Some(2) && finished.stderr.contains("not a size"), "{finished:?}");
}
