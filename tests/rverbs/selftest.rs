//! `rverbs selftest`, on working devices and on the model's broken ones.

use super::*;
use crate::support::model;

/// One pass of each check, with patience for a loaded machine.
const BRIEF: &str = "--time 0 --timeout 60";

fn checks(document: &Value) -> &[Value] {
    document["ports"][0]["checks"].as_array().unwrap()
}

#[track_caller]
fn assert_fits(finished: &Finished) {
    assert!(finished.stdout.lines().all(|line| line.chars().count() <= 100), "{}", finished.stdout);
}

#[test]
fn every_device_passes_on_every_path_that_it_has() {
    for device in support::devices() {
        let document = json(&run(&format!("selftest {} {BRIEF} --json", device.name)).success());
        let (port, direct) = (&document["ports"][0], has_direct_path(&device));
        assert!(document["passed"] == true && port["has_direct_path"] == direct, "{document}");
        assert_eq!(checks(&document).len(), if direct { 4 * 19 } else { 19 });
        for checked in checks(&document) {
            let needs = match checked["check"].as_str().unwrap() {
                "atomics" => Features::ATOMICS,
                "immediates" => Features::IMMEDIATES,
                "timestamps" => Features::TIMESTAMPS,
                "uc" => Features::UNRELIABLE,
                "reset" => Features::CONNECT_BY_HAND,
                _ => Features::empty(),
            };
            let passed = if checked["check"] == "counters" { "unfinished" } else { "ok" };
            let can = has(&device, needs);
            assert_eq!(checked["result"], if can { passed } else { "unsupported" }, "{checked}");
            assert_eq!(number(&checked["requests"]) > 0.0, can, "{checked}");
        }
        let rates = port["rates"].as_array().unwrap();
        assert_eq!(rates.len(), if direct { 4 } else { 2 });
        assert!(rates.iter().all(|rate| number(&rate["min"]) > 0.0), "{port}");
    }
}

#[test]
fn the_text_suits_a_bug_report() {
    for device in support::devices() {
        let mut command = rverbs(&format!("selftest {}:1 {BRIEF} --only send,rate", device.name));
        let finished = support::run(command.env("MLX5_UNHEARD_OF", "x".repeat(150)), PATIENCE).success();
        let path = if has_direct_path(&device) { "direct to provider" } else { "has no direct path" };
        for text in [env!("CARGO_PKG_VERSION"), "Linux", "MLX5_UNHEARD_OF=x", "firmware", path, "ok (", "/s", "PASSED"]
        {
            assert!(finished.stdout.contains(text), "{text:?} in {}", finished.stdout);
        }
        assert_fits(&finished);
    }
}

#[test]
fn mistakes_are_named() {
    assert_fails(&run("selftest none9"), &["none9"]);
    for (words, why) in [("--only sned", "possible values"), ("--timeout 0", "at least"), ("--time 25h", "at most")] {
        let finished = run(&format!("selftest {words}"));
        assert!(finished.status.code() == Some(2) && finished.stderr.contains(why), "{finished:?}");
    }
}

#[test]
fn the_counters_wrap_when_there_is_time() {
    if support::on_model() {
        let document = json(&run("selftest mlx5_0 --only counters --time 1h --timeout 60 --json").success());
        assert!(checks(&document).iter().all(|it| it["result"] == "ok" && number(&it["requests"]) > 65_536.0));
    }
}

#[test]
fn a_link_that_is_cut_fails_by_name_and_in_time() {
    if !support::on_model() {
        return;
    }
    model::alone(|| {
        let mut running = Child::spawn(&mut rverbs("selftest mlx5_0 --only write,read --time 1h --timeout 500ms"));
        running.wait_for_output("  write", PATIENCE);
        model::order("cut mlx5_0 all");
        let finished = running.wait(PATIENCE);
        assert_fails(&finished, &["these checks failed: mlx5_0:1 write"]);
        for text in ["FAILED write, provider: ", "FAILED write, direct: ", "not run"] {
            assert!(finished.stdout.contains(text), "{text:?} in {}", finished.stdout);
        }
        assert_fits(&finished);
    });
}

#[test]
fn a_port_that_is_down_is_skipped_and_is_no_pass() {
    if !support::on_model() {
        return;
    }
    model::alone(|| {
        model::order("port mlx5_0 down");
        let document = json(&run(&format!("selftest {BRIEF} --only send --json")).success());
        assert_eq!(document["skipped"][0]["device"], "mlx5_0:1");
        assert_eq!(document["ports"].as_array().unwrap().len(), 3);
        assert_fails(&run("selftest mlx5_0"), &["no port can be checked"]);
    });
}
