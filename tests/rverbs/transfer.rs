//! `rverbs transfer`.

use crate::support::{Child, devices, on_model};
use crate::{PATIENCE, assert_fails, json, number, run, rverbs};

fn server(flags: &str) -> (Child, String) {
    let mut server = Child::spawn(&mut rverbs(&format!("transfer --listen 127.0.0.1:0 {flags}")));
    server.wait_for_output("\n", PATIENCE);
    let address = server.stdout().trim().strip_prefix("listening on ").unwrap().to_owned();
    (server, address)
}

#[test]
fn transfer_verifies_pages_and_reports_each_path() {
    let names = Vec::from_iter(devices().into_iter().map(|device| device.name)).join(",");
    let (_server, address) = server(&format!("--device {names} --max-memory 16M"));
    let client = format!("transfer {address} --device {names}");
    let report =
        json(&run(&format!("{client} --pages 0.3k --page-size 4KiB -D 100ms --verify --json --direct")).success());
    let paths = report["paths"].as_array().unwrap();
    assert_eq!(paths.len(), devices().len());
    assert!(paths.iter().all(|path| path["up"] == true && number(&path["bytes"]) > 0.0), "{report}");
    assert_eq!(
        paths.iter().map(|path| number(&path["bytes"])).sum::<f64>(),
        number(&report["transfers"]) * 300.0 * 4096.0
    );

    assert_fails(&run(&client), &["it refused", "16 MiB of --max-memory"]);
    if on_model() {
        let table = run(&format!("{client} --pages 1 --page-size 1 -D 0")).success().stdout;
        assert!(table.contains("1 transfers of 1 pages") && table.contains("mlx5_1 to mlx5_1  up"), "{table}");
        assert_fails(&run(&format!("{client} --page-size 1G")), &["--max-memory"]);
        assert_fails(&run(&format!("{client} --pages 2M --page-size 1")), &["1048576"]);
    }
}
