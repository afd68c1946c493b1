//! Finds the system's rdma-core, generates `sys` from its headers, and compiles their inline functions and macros.

use std::path::{Path, PathBuf};
use std::{env, fs, panic};

use bindgen::callbacks::{DeriveTrait, ImplementsTrait, ParseCallbacks};

const INSTALL: &str = "Install what the build needs. \
    Debian, Ubuntu: `sudo apt-get install gcc pkg-config libclang-dev libibverbs-dev librdmacm-dev`. \
    Fedora, RHEL: `sudo dnf install gcc pkgconf-pkg-config clang-devel rdma-core-devel`.";

/// What the safe layer uses of newer headers than rdma-core 44's, under `cfg(rdma_core_has = "NAME")`.
const NEWER: [&str; 3] = ["active_speed_ex", "ibv_dm_export_dmabuf_fd", "ibv_query_port_speed"];

fn main() {
    // A logged error fails the build with this line alone; a panic or an exit status would dump all output too.
    if let Err(cause) = build() {
        println!("cargo::error={} {INSTALL}", cause.replace('\n', " "));
    }
}

fn build() -> Result<(), String> {
    for input in ["build.rs", "wrapper.h", "shims"] {
        println!("cargo::rerun-if-changed={input}");
    }
    println!("cargo::rerun-if-env-changed=LIBCLANG_PATH");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));

    // Other RDMA crates, and other versions of this one, may be linked into the same program.
    let suffix = format!("__rdma_verbs_{}", env!("CARGO_PKG_VERSION").replace(['.', '-', '+'], "_"));
    println!("cargo::rustc-env=RDMA_VERBS_SHIM_SUFFIX={suffix}");

    let includes = find_rdma_core()?;
    // For the tests that hold the crate against the headers.
    let headers = pkg_config::get_variable("libibverbs", "includedir").unwrap_or_default();
    println!("cargo::rustc-env=RDMA_VERBS_INCLUDE_DIR={headers}");
    // For the test of this program's messages.
    println!("cargo::rustc-env=RDMA_VERBS_BUILD_SCRIPT={}", env::current_exe().unwrap_or_default().display());
    find_libclang()?;
    generate_bindings(&includes, &suffix, &out)?;
    // docs.rs has rdma-core's headers and libclang, and links nothing.
    if env::var_os("DOCS_RS").is_none() {
        compile_shims(&includes, &suffix, &out)?;
    }
    Ok(())
}

/// Links both libraries, and returns the folders of their headers.
fn find_rdma_core() -> Result<Vec<PathBuf>, String> {
    let mut includes = Vec::new();
    for name in ["librdmacm", "libibverbs"] {
        let library = pkg_config::Config::new().print_system_libs(false).probe(name).map_err(|error| match error {
            pkg_config::Error::Command { cause, .. } => format!("Cannot run pkg-config: {cause}."),
            pkg_config::Error::Failure { .. } | pkg_config::Error::ProbeFailure { .. } => format!(
                "pkg-config cannot find {name} or a library that it requires \
                 (for an rdma-core in a folder of its own, set PKG_CONFIG_PATH)."
            ),
            other => format!("Cannot find {name}: {other}"),
        })?;
        // So that this package's own programs load the rdma-core they were built for. System folders are not listed.
        if env::var_os("HOST") == env::var_os("TARGET") {
            for folder in &library.link_paths {
                println!("cargo::rustc-link-arg=-Wl,-rpath,{}", folder.display());
            }
        }
        includes.extend(library.include_paths);
    }
    Ok(includes)
}

/// bindgen panics when it cannot load libclang, and has no other way to tell.
fn find_libclang() -> Result<(), String> {
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let loaded = panic::catch_unwind(bindgen::clang_version);
    panic::set_hook(hook);
    loaded.map(drop).map_err(|_| "Cannot load libclang (for one in a folder of its own, set LIBCLANG_PATH).".into())
}

fn generate_bindings(includes: &[PathBuf], suffix: &str, out: &Path) -> Result<(), String> {
    let bindings = bindgen::builder()
        .header("wrapper.h")
        .clang_args(includes.iter().map(|folder| format!("-I{}", folder.display())))
        .allowlist_file(r".*/infiniband/(verbs|verbs_api|sa|ib_user_ioctl_verbs)\.h")
        .allowlist_file(r".*/rdma/rdma_(cma|verbs)\.h")
        .blocklist_file(r".*/(bits|netinet|sys)/.*\.h") // The C library's types come from `libc`.
        .blocklist_function("ibv_get_device_list|ibv_query_port|ibv_reg_mr|ibv_reg_mr_iova") // shims/macros.c
        .blocklist_function("_+ibv_.*") // What those macros, and some inline functions, are made of.
        .blocklist_var(".*_H") // Include guards.
        .default_enum_style(bindgen::EnumVariation::Consts)
        .prepend_enum_name(false)
        .derive_default(true)
        .generate_comments(false)
        .use_core()
        .rust_target(bindgen::RustTarget::stable(85, 0).map_err(|error| error.to_string())?)
        .rust_edition(bindgen::RustEdition::Edition2024)
        .wrap_static_fns(true)
        .wrap_static_fns_suffix(suffix)
        .wrap_static_fns_path(out.join("inlines"))
        .parse_callbacks(Box::new(ForeignTypes))
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
        .generate()
        .map_err(|error| format!("Cannot read rdma-core's headers: {error}."))?
        .to_string();
    for name in NEWER {
        println!("cargo::rustc-check-cfg=cfg(rdma_core_has, values({name:?}))");
        if bindings.contains(name) {
            println!("cargo::rustc-cfg=rdma_core_has={name:?}");
        }
    }
    let path = out.join("bindings.rs");
    fs::write(&path, bindings).map_err(|error| format!("Cannot write {}: {error}.", path.display()))
}

fn compile_shims(includes: &[PathBuf], suffix: &str, out: &Path) -> Result<(), String> {
    cc::Build::new()
        .file(out.join("inlines.c"))
        .file("shims/macros.c")
        .include(".")
        .includes(includes)
        .define("SHIM_SUFFIX", suffix)
        // In every profile, so that a post or a poll through its shim is one load and a jump.
        .opt_level(2)
        .force_frame_pointer(false)
        .warnings(false)
        .try_compile("rdma_verbs_shims")
        .map_err(|error| format!("Cannot compile the C shims: {error}."))
}

/// Tells bindgen about the types that it does not generate: C's integers, and the structs taken from `libc`.
#[derive(Debug)]
struct ForeignTypes;

impl ParseCallbacks for ForeignTypes {
    fn blocklisted_type_implements_trait(&self, name: &str, wanted: DeriveTrait) -> Option<ImplementsTrait> {
        let is_struct = ["pthread_", "sockaddr", "timespec"].iter().any(|prefix| name.contains(prefix));
        Some(match wanted {
            DeriveTrait::Copy => ImplementsTrait::Yes,
            _ if !is_struct => ImplementsTrait::Yes,
            DeriveTrait::Default => ImplementsTrait::Manually,
            _ => ImplementsTrait::No,
        })
    }
}
