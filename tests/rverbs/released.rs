//! Today's rverbs against the release's, in both roles.

use super::*;

/// The paths of all of a document's fields.
fn fields(value: &Value, path: &str) -> Vec<String> {
    match value {
        Value::Object(map) => map.iter().flat_map(|(name, value)| fields(value, &format!("{path}.{name}"))).collect(),
        Value::Array(items) => items.iter().flat_map(|item| fields(item, path)).collect(),
        _ => vec![path.to_owned()],
    }
}

#[test]
fn each_measures_against_the_other_and_reports_in_the_same_form() {
    let [todays, releases]: [fn() -> Command; 2] = [|| support::binary("rverbs"), || support::released("rverbs")];
    for device in support::devices() {
        let servers = [releases, todays].map(|program| Server::start_with(program(), device.ip, ""));
        let by_hand = if has(&device, Features::CONNECT_BY_HAND) { "--tcp" } else { "" };
        // With --tcp the bytes of an `Endpoint` cross, and with a WRITE or a READ those of a `RemoteSlice`.
        for test in ["lat --op send", &format!("bw --op write {by_hand}"), "bw --op read --csv"] {
            let format = if test.ends_with("--csv") { "" } else { "--json" };
            let words = format!("{test} {format} --verify --sleep --size 3k --iters 20 --warmup 0");
            let [new, old] = [(todays, &servers[0]), (releases, &servers[1])].map(|(program, server)| {
                let mut client = program();
                support::run(client.args(words.split_whitespace()).arg(server.address.to_string()), PATIENCE).success()
            });
            if format.is_empty() {
                assert_eq!(new.stdout.lines().next(), old.stdout.lines().next());
                assert_eq!((new.stdout.lines().count(), old.stdout.lines().count()), (2, 2));
            } else {
                let (new, old) = (json(&new), json(&old));
                assert_eq!([&new, &old].map(|document| number(&document["results"][0]["transfers"])), [20.0; 2]);
                assert_eq!((&new["schema"], fields(&new, "")), (&old["schema"], fields(&old, "")));
            }
        }
    }
}
