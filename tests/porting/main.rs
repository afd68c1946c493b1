//! `docs/porting.md` is true: its table against the headers and the source, and its steps against the programs.

// scripts/test: on=host

mod source;

use std::collections::BTreeSet;
use std::fs;

use source::{aliases, rust_files, words};

const PAGE: &str = include_str!("../../docs/porting.md");

/// One function's line in the table.
#[derive(Debug)]
struct Row {
    function: &'static str,
    /// Such as `Qp::post`; none for a function that is left to `sys`.
    counterparts: Vec<&'static str>,
    run_on: &'static str,
    note: &'static str,
}

/// The part of the page under a heading of the second level.
fn section(heading: &str) -> &'static str {
    PAGE.split("\n## ").find_map(|section| section.strip_prefix(heading)).expect(heading)
}

/// What stands between backticks.
fn code_spans(text: &str) -> impl Iterator<Item = &str> {
    text.split('`').skip(1).step_by(2)
}

fn is_c_name(word: &str) -> bool {
    word.starts_with("ibv_") || word.starts_with("rdma_")
}

fn rows() -> Vec<Row> {
    let row = |line: &'static str| match line.split('|').map(str::trim).collect::<Vec<_>>()[..] {
        ["", function, rust, run_on, note, ""] => {
            let counterparts = code_spans(rust).filter(|&name| name != "sys").collect();
            Row { function: function.trim_matches('`'), counterparts, run_on, note }
        }
        _ => panic!("this row does not have four cells: {line}"),
    };
    section("Every function").lines().filter(|line| line.starts_with("| `")).map(row).collect()
}

/// The three installed headers, without their comments.
fn headers() -> String {
    let read = |header| fs::read_to_string(format!("{}/{header}", env!("RDMA_VERBS_INCLUDE_DIR"))).unwrap();
    let text = ["infiniband/verbs.h", "rdma/rdma_cma.h", "rdma/rdma_verbs.h"].map(read).concat();
    text.split("/*").map(|part| part.split_once("*/").map_or(part, |(_, code)| code)).collect()
}

#[test]
fn the_page_lists_each_function_of_the_headers_once() {
    let headers = headers();
    let before_parenthesis = headers.split('(').filter(|code| code.ends_with(char::is_alphanumeric));
    let declared: BTreeSet<_> =
        before_parenthesis.filter_map(|code| words(code).next_back()).filter(|name| is_c_name(name)).collect();

    let (rows, mut listed) = (rows(), BTreeSet::new());
    for row in &rows {
        assert!(declared.contains(row.function), "the headers have no {}", row.function);
    }
    let newer = code_spans(section("Newer functions")).filter(|name| is_c_name(name));
    for name in rows.iter().map(|row| row.function).chain(newer) {
        assert!(listed.insert(name), "{name} is listed twice");
    }
    let missing: Vec<_> = declared.difference(&listed).collect();
    assert!(missing.is_empty(), "docs/porting.md lacks {missing:?}");
}

#[test]
fn at_least_180_are_safe_and_the_others_have_a_reason() {
    let (left, safe): (Vec<_>, Vec<_>) = rows().into_iter().partition(|row| row.counterparts.is_empty());
    assert_eq!(left.len() + safe.len(), 214);
    assert!(safe.len() >= 180, "only {} have a safe counterpart", safe.len());
    assert!(PAGE.contains(&format!(", {} have a safe counterpart", safe.len())), "the count is {}", safe.len());
    for row in left {
        assert!(!row.note.is_empty() && row.run_on == "no", "{row:?}");
    }
}

#[test]
fn each_counterpart_is_a_safe_public_item_with_the_alias() {
    let aliases = aliases();
    let mut missing = Vec::new();
    for row in rows() {
        let lacks = |item: &&&str| !aliases.contains(&(item.to_string(), row.function.to_owned()));
        missing.extend(row.counterparts.iter().filter(lacks).map(|item| format!("{} on {item}", row.function)));
    }
    assert!(missing.is_empty(), "add these aliases, or mend docs/porting.md: {missing:#?}");
}

#[test]
fn no_alias_misspells_a_function() {
    let headers = headers();
    let newer = code_spans(section("Newer functions"));
    // The last is declared in a header that `verbs.h` includes.
    let known: BTreeSet<_> = words(&headers).chain(newer).chain(["ibv_advise_mr_advice"]).collect();
    let unknown: Vec<_> =
        aliases().into_iter().filter(|(_, name)| is_c_name(name) && !known.contains(&**name)).collect();
    assert!(unknown.is_empty(), "the headers have no such names: {unknown:?}");
}

/// This goes by names, so it notices a test that has gone, but not which device a test runs on.
#[test]
fn what_is_said_to_run_is_named_in_a_test() {
    let mut texts = [const { String::new() }; 3];
    for (path, text) in rust_files("tests").into_iter().chain(rust_files("examples")) {
        texts[["tests/hardware", "tests/mlx5"].iter().position(|folder| path.starts_with(folder)).unwrap_or(2)] +=
            &text;
    }
    let [on_stand_in, on_model, on_devices] = texts.each_ref().map(|text| words(text).collect::<BTreeSet<_>>());
    for row in rows().into_iter().filter(|row| !row.counterparts.is_empty()) {
        let used = match row.run_on {
            "rxe, siw" | "rxe" | "needs none" => &on_devices,
            "model" => &on_model,
            "stand-in" => &on_stand_in,
            _ => panic!("{row:?} does not say where it was run"),
        };
        // A type is often used without being named.
        let methods: Vec<_> = row.counterparts.iter().filter_map(|item| Some(item.split_once("::")?.1)).collect();
        assert!(methods.is_empty() || methods.iter().any(|method| used.contains(method)), "no test uses {row:?}");
    }
}

#[test]
fn the_steps_add_up_to_the_two_programs() {
    for (language, program) in
        [("c\n", include_str!("../../examples/ask/ask.c")), ("rust\n", include_str!("../../examples/ask/main.rs"))]
    {
        let steps: Vec<_> =
            section("One program").split("```").filter_map(|block| block.strip_prefix(language)).collect();
        assert_eq!(steps.len(), 6);
        let squeezed = |code: &str| code.split_whitespace().collect::<String>();
        assert!(squeezed(program).ends_with(&squeezed(&(steps.concat() + "}"))), "the page's {language} differs");
    }
}
