//! The source keeps the structure that ARCHITECTURE.md describes.

// scripts/test: on=host

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// Each uses only those before it.
const LAYERS: [&str; 18] = [
    "sys",
    "error",
    "util",
    "provider",
    "device",
    "memory",
    "completion",
    "ledger",
    "request",
    "datapath",
    "cq",
    "qp",
    "cm",
    "raw",
    "rdma_sys",
    "net",
    "transfer",
    "tokio",
];

/// A module's path from the crate's root, such as `["qp", "srq", "queue"]`.
type Module = Vec<String>;

/// Each module under `folder`, with its code. Comments and the text of strings are left out.
fn modules(folder: &str) -> BTreeMap<Module, String> {
    fn walk(folder: &Path, parent: &[String], found: &mut BTreeMap<Module, String>) {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
            let module = [parent, &[name.clone()][..usize::from(name != "mod")]].concat();
            if path.is_dir() {
                walk(&path, &module, found);
            } else {
                found.insert(module, code(&fs::read_to_string(path).unwrap()));
            }
        }
    }
    let mut found = BTreeMap::new();
    walk(&Path::new(env!("CARGO_MANIFEST_DIR")).join(folder), &[], &mut found);
    found
}

fn library() -> BTreeMap<Module, String> {
    let mut all = modules("src");
    all.retain(|module, _| !["bin", "lib", "compile_fail"].contains(&module[0].as_str()));
    all
}

fn code(source: &str) -> String {
    let lines = source.lines().filter(|line| !line.trim_start().starts_with("//"));
    let text = lines.collect::<Vec<_>>().join("\n").replace("\\\\", "").replace("\\\"", "").replace("'\"'", "");
    text.split('"').step_by(2).collect()
}

/// The paths that `code` names from `crate` or `super`, as they are from the crate's root. A module's own `use` of a
/// child counts too.
fn references(module: &Module, code: &str) -> BTreeSet<Module> {
    let own_tests = code.find("#[cfg(test)]\nmod tests {").unwrap_or(code.len());
    let is_part = |c: char| c.is_alphanumeric() || c == '_' || c == ':';
    let (code, mut found) = (&code[..own_tests], BTreeSet::new());
    for (at, word) in code.split(|c| !is_part(c)).map(|word| (word.as_ptr().addr() - code.as_ptr().addr(), word)) {
        let is_import = code[..at].ends_with("use ");
        let is_nested = is_import && code[..at].rsplit('\n').next().unwrap().starts_with(' ');
        let mut path = match word.split("::").next().unwrap() {
            "crate" | "super" if code[..at].ends_with("pub(") || code[..at].ends_with("pub(in ") => continue,
            // That is a module inside the file, and its parent is the file.
            "super" if is_nested => continue,
            "crate" => Vec::new(),
            "super" => module.clone(),
            _ if is_import => module.clone(),
            _ => continue,
        };
        for part in word.split("::").filter(|part| !["crate", "self", ""].contains(part)) {
            if part == "super" { drop(path.pop()) } else { path.push(part.to_owned()) }
        }
        let rest = &code[at + word.len()..];
        let group = rest.strip_prefix('{').filter(|_| word.ends_with("::")).map(|rest| rest.split('}').next().unwrap());
        for member in group.unwrap_or_default().split(',') {
            let first = member.trim().split([':', ' ']).next().filter(|name| !["", "self"].contains(name));
            found.insert(path.iter().cloned().chain(first.map(str::to_owned)).collect());
        }
    }
    found
}

#[test]
fn each_layer_uses_only_those_before_it() {
    let rank = |name: &str| LAYERS.iter().position(|layer| *layer == name);
    let mut wrong = Vec::new();
    for (module, code) in library() {
        let own = rank(&module[0]).unwrap_or_else(|| panic!("{} is not a known layer", module[0]));
        // A name that is no layer is one that lib.rs re-exports.
        let upwards = |path: &Module| path.first().is_some_and(|first| rank(first).is_none_or(|used| used > own));
        let paths = references(&module, &code).into_iter().filter(upwards);
        wrong.extend(paths.map(|path| format!("{} uses {}", module.join("::"), path.join("::"))));
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

/// The imports that are on a circle.
fn circles(modules: &BTreeMap<Module, String>) -> BTreeSet<(String, String)> {
    // An import joins the two children of the deepest module that has both its ends.
    let mut edges = BTreeSet::new();
    for (from, code) in modules {
        for mut to in references(from, code) {
            while !to.is_empty() && !modules.contains_key(&to) {
                to.pop();
            }
            let shared = from.iter().zip(&to).take_while(|(one, other)| one == other).count();
            let end = |module: &Module| module[..module.len().min(shared + 1)].join("::");
            edges.insert((end(from), end(&to)));
        }
    }
    let leads_back = |(start, first): &&(String, String)| {
        let (mut seen, mut open) = (BTreeSet::new(), vec![first]);
        while let Some(at) = open.pop() {
            open.extend(edges.iter().filter(|(from, to)| from == at && seen.insert(to)).map(|(_, to)| to));
        }
        start != first && seen.contains(start)
    };
    edges.iter().filter(leads_back).cloned().collect()
}

#[test]
fn no_imports_go_in_a_circle() {
    // The hand-written parts of `sys` name the generated ones through their parent.
    let library = library().into_iter().filter(|(module, _)| module[0] != "sys").collect();
    assert_eq!(circles(&library), BTreeSet::new());
    assert_eq!(circles(&modules("src/bin/rverbs")), BTreeSet::new());
}

#[test]
fn a_circle_is_found_however_its_imports_are_written() {
    let module = |path: &str, code: &str| (path.split('/').map(str::to_owned).collect(), code.to_owned());
    let ring = [module("a/x", "use super::{y, z::Z};"), module("a/y", ""), module("a/z", "fn f(_: crate::a::x::X) {}")];
    let expected = [("a::x", "a::z"), ("a::z", "a::x")].map(|(from, to)| (from.to_owned(), to.to_owned()));
    assert_eq!(circles(&ring.into()), expected.into());
}

fn has_word(code: &str, wanted: impl Fn(&str) -> bool) -> bool {
    code.split(|c: char| !c.is_alphanumeric() && c != '_').any(wanted)
}

#[test]
fn unsafe_code_is_only_in_the_core_and_in_the_owners_of_c_handles() {
    let is_allowed = |module: &Module| {
        ["sys", "error", "memory", "ledger", "datapath", "raw"].contains(&module[0].as_str())
            || module.iter().any(|part| part == "handle")
            || module == &["device", "owner"]
    };
    let mut all = modules("src");
    all.retain(|module, code| has_word(code, |word| word == "unsafe") && !is_allowed(module));
    assert_eq!(Vec::from_iter(all.into_keys()), Vec::<Module>::new());
}

#[test]
fn only_the_data_path_posts_and_polls() {
    let is_call = |word: &str| {
        ["ibv_post_", "ibv_wr_", "ibv_poll_cq", "ibv_start_poll", "ibv_bind_mw"]
            .iter()
            .any(|start| word.starts_with(start))
    };
    let mut all = library();
    all.retain(|module, code| module[0] != "sys" && has_word(code, is_call));
    assert_eq!(Vec::from_iter(all.into_keys()), ["cq", "qp", "recv", "send"].map(|file| ["datapath", "verbs", file]));
}
