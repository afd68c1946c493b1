//! The build script's answers to what it cannot build.

use std::fs;
use std::process::Command;

use crate::support::pair::PATIENCE;
use crate::support::run;

/// Runs the build script up to the point where it loads libclang, or further if `variables` let it. Returns its one
/// error, and all that it printed.
fn build(variables: &[(&str, &str)]) -> (String, String) {
    let mut script = Command::new(env!("RDMA_VERBS_BUILD_SCRIPT"));
    script.envs([("HOST", "x86_64-unknown-linux-gnu"), ("TARGET", "x86_64-unknown-linux-gnu")]);
    script.envs([("OUT_DIR", "/nonexistent"), ("LIBCLANG_PATH", "/nonexistent")]);
    for (name, value) in variables {
        if value.is_empty() {
            script.env_remove(name)
        } else {
            script.env(name, value)
        };
    }
    let output = run(&mut script, PATIENCE).success().stdout;
    let errors: Vec<_> = output.lines().filter_map(|line| line.strip_prefix("cargo::error=")).collect();
    assert_eq!(errors.len(), 1, "{output}");
    (errors[0].to_owned(), output)
}

const GOES_ON: &str = "Cannot load libclang";
const DLOPEN: (&str, &str) = ("CARGO_FEATURE_DLOPEN", "1");

#[track_caller]
fn says(variables: &[(&str, &str)], words: &[&str]) -> String {
    let (error, _) = build(variables);
    assert!(words.iter().all(|word| error.contains(word)), "{variables:?}: {error}");
    error
}

#[test]
fn static_linking_is_refused_with_the_reason_and_the_ways_out() {
    for name in ["PKG_CONFIG_ALL_STATIC", "LIBIBVERBS_STATIC", "LIBRDMACM_STATIC"] {
        says(&[(name, "1")], &[name, "provider", "feature `dlopen`", "LIBIBVERBS_DYNAMIC=1"]);
        says(&[(name, "1"), DLOPEN], &[GOES_ON]);
    }
    says(&[("PKG_CONFIG_ALL_STATIC", "1"), ("LIBIBVERBS_DYNAMIC", "1"), ("LIBRDMACM_DYNAMIC", "1")], &[GOES_ON]);
    let crt_static = ("CARGO_CFG_TARGET_FEATURE", "crt-static,fxsr");
    for variables in [&[crt_static][..], &[crt_static, DLOPEN]] {
        says(variables, &["provider", "target-feature=-crt-static"]);
    }
}

#[test]
fn the_libraries_are_linked_unless_the_feature_dlopen_is_on() {
    assert!(build(&[]).1.contains("rustc-link-lib=ibverbs"));
    assert!(!build(&[DLOPEN]).1.contains("rustc-link-lib"));
}

#[test]
fn an_rdma_core_that_is_too_old_gets_one_line() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["libibverbs", "librdmacm"] {
        let description = format!("Name: {name}\nDescription: of RHEL 7\nVersion: 1.5.22.4\n");
        fs::write(folder.path().join(format!("{name}.pc")), description).unwrap();
    }
    let error = says(&[("PKG_CONFIG_PATH", folder.path().to_str().unwrap())], &["22 is too old", "28 or later"]);
    assert!(!error.contains("apt-get"), "{error}");
}

#[test]
fn a_libclang_without_its_own_headers_is_told_from_missing_packages() {
    let libclang = std::env::var("LIBCLANG_PATH").unwrap_or_default();
    let folder = tempfile::tempdir().unwrap();
    // With a clang program, bindgen would ask that for the headers.
    let no_headers = ("BINDGEN_EXTRA_CLANG_ARGS", "-nobuiltininc");
    let variables = [("LIBCLANG_PATH", &*libclang), ("OUT_DIR", folder.path().to_str().unwrap()), no_headers];
    let error = says(&[&variables[..], &[("CLANG_PATH", "/bin/true")]].concat(), &["libclang-common-", "CLANG_PATH"]);
    assert!(error.contains("stddef.h") && !error.contains("libibverbs-dev"), "{error}");
}
