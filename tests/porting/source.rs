//! Reads the crate's aliases from its source. rustdoc would need the compiler in the guest, and a parser of Rust does
//! not see into macros, so this goes by lines, as rustfmt lays them out.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

/// The identifiers and numbers in some code.
pub fn words(code: &str) -> impl DoubleEndedIterator<Item = &str> {
    code.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// The path and text of every Rust file under a folder of the package.
pub fn rust_files(folder: impl AsRef<Path>) -> Vec<(PathBuf, String)> {
    let (root, mut files) = (Path::new(env!("CARGO_MANIFEST_DIR")), Vec::new());
    for entry in fs::read_dir(root.join(&folder)).unwrap().map(Result::unwrap) {
        let path = folder.as_ref().join(entry.file_name());
        if entry.file_type().unwrap().is_dir() {
            files.extend(rust_files(path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push((path, fs::read_to_string(entry.path()).unwrap()));
        }
    }
    files
}

/// Each safe public item, as `Type` or `Type::member`, with each of its aliases.
pub fn aliases() -> BTreeSet<(String, String)> {
    let files = rust_files("src").into_iter().filter(|(path, _)| !path.starts_with("src/bin"));
    aliases_in(&files.map(|(_, text)| text).collect::<String>())
}

fn aliases_in(source: &str) -> BTreeSet<(String, String)> {
    let mut scan = Scan { source, ..Scan::default() };
    scan.read(source, &[]);
    scan.found
}

#[derive(Default)]
struct Scan<'a> {
    source: &'a str,
    /// The type whose members are being read.
    owner: &'a str,
    /// The aliases of the item that comes next.
    pending: Vec<&'a str>,
    found: BTreeSet<(String, String)>,
}

impl<'a> Scan<'a> {
    /// In the body of a macro, `$type` stands for the first word of its `arguments`, and `$alias` for the last.
    fn read(&mut self, code: &'a str, arguments: &[&'a str]) {
        let mut lines = code.lines();
        while let Some(line) = lines.next().map(str::trim_start) {
            if line.starts_with("macro_rules!") {
                lines.find(|line| *line == "}");
            } else if let Some(attribute) = line.strip_prefix("#[doc(alias") {
                self.pending.extend(attribute.split('"').skip(1).step_by(2));
                self.pending.extend(arguments.last().filter(|_| attribute.contains("$alias")));
            } else if let Some((body, arguments)) = self.macro_call(line) {
                self.read(body, &arguments);
            } else if !line.starts_with("#[") && !line.starts_with("//") {
                self.item(line, arguments);
            }
        }
    }

    /// The body and the arguments, if `line` calls a macro that declares aliases.
    fn macro_call(&self, line: &'a str) -> Option<(&'a str, Vec<&'a str>)> {
        let (name, arguments) = line.split_once("!(")?;
        if !["sending", "receiving", "outgoing_options", "prefetch"].contains(&name) {
            return None;
        }
        let (_, rest) = self.source.split_once(&format!("macro_rules! {name} {{\n"))?;
        Some((rest.split_once("\n}\n")?.0, words(arguments).collect()))
    }

    fn item(&mut self, line: &'a str, arguments: &[&'a str]) {
        if line.starts_with("impl") && line.contains(" $type") {
            self.owner = arguments[0];
        } else if line.starts_with("impl<") || line.starts_with("impl ") {
            self.owner = words(after_generics(&line["impl".len()..])).next().unwrap_or_default();
        } else if line.starts_with("pub ") || !self.pending.is_empty() {
            let path = match words(line).take(4).collect::<Vec<_>>()[..] {
                ["pub", "unsafe", ..] => None,
                _ if line.starts_with("pub(") || line.starts_with("fn ") => None,
                ["pub", "struct" | "enum" | "trait", name, ..] => Some(self.declare(name)),
                // A type in `c_enum!`.
                [name, ..] if line.ends_with(") {") && !line.starts_with("pub") => Some(self.declare(name)),
                ["pub", "fn", name, ..] | ["pub", "const", "fn", name] | ["pub" | "const", name, ..] | [name, ..] => {
                    Some(format!("{}::{name}", self.owner))
                }
                [] => None,
            };
            self.found.extend(self.pending.drain(..).filter_map(|alias| Some((path.clone()?, alias.to_owned()))));
        }
    }

    fn declare(&mut self, name: &'a str) -> String {
        self.owner = name;
        name.to_owned()
    }
}

/// What follows `<T: Bound<U>>`, if `code` starts with the like.
fn after_generics(code: &str) -> &str {
    let mut depth = 0;
    let end = code.find(|c| {
        depth += i32::from(c == '<') - i32::from(c == '>');
        depth == 0
    });
    &code[end.unwrap_or(0)..]
}

#[test]
fn only_a_safe_public_item_gets_the_alias_before_it() {
    let source = r#"
        #[doc(alias = "a")]
        pub struct Thing<T>(T);
        impl<T: Into<u8>> Other<T> {
            #[doc(alias("b", "c"))]
            #[inline]
            pub fn safe(&self) {}
            pub fn next(&self) {}
            #[doc(alias = "d")]
            pub unsafe fn raw(&self) {}
            #[doc(alias = "e")]
            pub(crate) fn inner(&self) {}
        }
    "#;
    let expected = [("Thing", "a"), ("Other::safe", "b"), ("Other::safe", "c")];
    assert_eq!(aliases_in(source), expected.map(|(item, alias)| (item.to_owned(), alias.to_owned())).into());
}
