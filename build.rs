//! Finds the system's rdma-core, generates `sys` from its headers, and compiles their inline functions and macros.

use std::path::{Path, PathBuf};
use std::{env, fs, panic};

use bindgen::callbacks::{DeriveTrait, ImplementsTrait, ParseCallbacks};

const INSTALL: &str = "Install what the build needs. \
    Debian, Ubuntu: `sudo apt-get install gcc pkg-config libclang-dev libibverbs-dev librdmacm-dev`. \
    Fedora, RHEL: `sudo dnf install gcc pkgconf-pkg-config clang-devel rdma-core-devel`.";

/// The oldest rdma-core that the crate supports.
const OLDEST: u32 = 28;

/// What the safe layer uses and the oldest rdma-core lacks.
///
/// A function of this list is looked up at its first call, so that a program starts on an rdma-core without it. The
/// Rust code sees `cfg(rdma_core_has = "NAME")` if the headers have a name, and `shims/older.h` sees `LACKS_NAME` if
/// not.
const NEWER: [&str; 15] = [
    "IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT",
    "_ibv_query_gid_ex",
    "_ibv_query_gid_table",
    "active_speed_ex",
    "ibv_dm_export_dmabuf_fd",
    "ibv_get_device_index",
    "ibv_is_fork_initialized",
    "ibv_query_ece",
    "ibv_query_port_speed",
    "ibv_query_qp_data_in_order",
    "ibv_reg_dmabuf_mr",
    "ibv_set_ece",
    "rdma_get_remote_ece",
    "rdma_reject_ece",
    "rdma_set_local_ece",
];

/// The symbols that verbs.h hides behind macros of the same name. `sys` has the macros, from `shims/macros.c`.
const MACROS: [&str; 4] = ["ibv_get_device_list", "ibv_query_port", "ibv_reg_mr", "ibv_reg_mr_iova"];

fn main() {
    // A logged error fails the build with this line alone; a panic or an exit status would dump all output too.
    if let Err(cause) = build() {
        println!("cargo::error={}", cause.replace('\n', " "));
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

    let is_linked = env::var_os("CARGO_FEATURE_DLOPEN").is_none();
    refuse_static_linking(is_linked)?;
    let mut flags = find_rdma_core(is_linked)?;
    let headers = pkg_config::get_variable("libibverbs", "includedir").unwrap_or_default();
    flags.extend(find_newer_names(Path::new(&headers))?);
    prepare_tests(&headers);
    find_libclang()?;
    let bindings = generate_bindings(&flags, &suffix, &out)?;
    // The shims call the `_ibv_*` functions. A program would need their versions even if it called none of those shims.
    let is_late = |name: &str| !is_linked || NEWER.contains(&name) || name.starts_with('_');
    let (bindings, renames) = bind_late(&bindings, &suffix, is_late);
    write(&out.join("bindings.rs"), &bindings)?;
    write(&out.join("renames.h"), &renames)?;
    // docs.rs has rdma-core's headers and libclang, and links nothing.
    if env::var_os("DOCS_RS").is_none() {
        compile_shims(&flags, &suffix, &out)?;
    }
    Ok(())
}

fn write(path: &Path, text: &str) -> Result<(), String> {
    fs::write(path, text).map_err(|error| format!("Cannot write {}: {error}.", path.display()))
}

fn refuse_static_linking(is_linked: bool) -> Result<(), String> {
    const REASON: &str = "libibverbs loads the provider for each device with dlopen, and this crate finds the \
        providers' own functions with dlsym";
    let features = env::var("CARGO_CFG_TARGET_FEATURE").unwrap_or_default();
    if features.split(',').any(|feature| feature == "crt-static") {
        return Err(format!(
            "A program that is linked with crt-static cannot use RDMA: {REASON}. Build with \
             `-C target-feature=-crt-static`. With the feature `dlopen`, the program then needs no RDMA library to start."
        ));
    }
    let is_set = |name: &str| {
        println!("cargo::rerun-if-env-changed={name}");
        env::var_os(name).is_some()
    };
    // These are the variables of the pkg-config crate, in its order.
    for library in ["LIBIBVERBS", "LIBRDMACM"] {
        let asked = [format!("{library}_STATIC"), format!("{library}_DYNAMIC"), "PKG_CONFIG_ALL_STATIC".into()];
        if let Some(name) = asked.iter().find(|name| is_set(name)).filter(|name| is_linked && name.ends_with("STATIC"))
        {
            return Err(format!(
                "{name} is set, but rdma-core cannot be linked statically: {REASON}. With the feature `dlopen`, a \
                 program needs no RDMA library to start. To link only rdma-core dynamically, set LIBIBVERBS_DYNAMIC=1 \
                 and LIBRDMACM_DYNAMIC=1."
            ));
        }
    }
    Ok(())
}

/// Finds both libraries, links them if `is_linked`, and returns the compiler's flags for their headers.
fn find_rdma_core(is_linked: bool) -> Result<Vec<String>, String> {
    let mut flags = Vec::new();
    for name in ["librdmacm", "libibverbs"] {
        let found =
            pkg_config::Config::new().statik(false).print_system_libs(false).cargo_metadata(is_linked).probe(name);
        let library = found.map_err(|error| match error {
            pkg_config::Error::Command { cause, .. } => format!("Cannot run pkg-config: {cause}. {INSTALL}"),
            pkg_config::Error::Failure { .. } | pkg_config::Error::ProbeFailure { .. } => format!(
                "pkg-config cannot find {name} or a library that it requires \
                 (for an rdma-core in a folder of its own, set PKG_CONFIG_PATH). {INSTALL}"
            ),
            other => format!("Cannot find {name}: {other} {INSTALL}"),
        })?;
        // The library's own version comes first, as in 1.14.44.0.
        if let Some(Ok(release @ ..OLDEST)) = library.version.split('.').nth(2).map(str::parse) {
            return Err(format!(
                "rdma-core {release} is too old: this crate needs {OLDEST} or later. Upgrade it, or set \
                 PKG_CONFIG_PATH to the lib/pkgconfig folder of a newer one."
            ));
        }
        // So that this package's own programs load the rdma-core they were built for. System folders are not listed.
        if env::var_os("HOST") == env::var_os("TARGET") {
            for folder in &library.link_paths {
                println!("cargo::rustc-link-arg=-Wl,-rpath,{}", folder.display());
            }
        }
        flags.extend(library.include_paths.iter().map(|folder| format!("-I{}", folder.display())));
    }
    Ok(flags)
}

/// Sets a `cfg` for each name of [`NEWER`] that the headers have, and returns a compiler's flag for each of the others.
/// Distributions add functions to old releases, so the version number would not tell.
fn find_newer_names(headers: &Path) -> Result<Vec<String>, String> {
    let mut text = String::new();
    for header in ["infiniband/verbs.h", "infiniband/ib_user_ioctl_verbs.h", "rdma/rdma_cma.h"] {
        let path = headers.join(header);
        text += &fs::read_to_string(&path)
            .map_err(|error| format!("Cannot read {}: {error}. {INSTALL}", path.display()))?;
    }
    let mut flags = Vec::new();
    for name in NEWER {
        println!("cargo::rustc-check-cfg=cfg(rdma_core_has, values({name:?}))");
        if text.contains(name) {
            println!("cargo::rustc-cfg=rdma_core_has={name:?}");
        } else {
            flags.push(format!("-DLACKS_{name}"));
        }
    }
    Ok(flags)
}

fn prepare_tests(headers: &str) {
    // Some hold the crate against the headers, and some check this program's messages.
    println!("cargo::rustc-env=RDMA_VERBS_INCLUDE_DIR={headers}");
    println!("cargo::rustc-env=RDMA_VERBS_BUILD_SCRIPT={}", env::current_exe().unwrap_or_default().display());
    // Some define functions of libibverbs themselves, which dlsym must find. The package has no tests.
    if Path::new("tests/hardware").exists() {
        println!("cargo::rustc-link-arg-tests=-Wl,--export-dynamic-symbol=ibv_*");
    }
}

/// bindgen panics when it cannot load libclang, and has no other way to tell.
fn find_libclang() -> Result<(), String> {
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let loaded = panic::catch_unwind(bindgen::clang_version);
    panic::set_hook(hook);
    loaded
        .map(drop)
        .map_err(|_| format!("Cannot load libclang (for one in a folder of its own, set LIBCLANG_PATH). {INSTALL}"))
}

fn generate_bindings(flags: &[String], suffix: &str, out: &Path) -> Result<String, String> {
    let bindings = bindgen::builder()
        .header("wrapper.h")
        .clang_args(flags)
        .allowlist_file(r".*/infiniband/(verbs|verbs_api|sa|ib_user_ioctl_verbs)\.h")
        .allowlist_file(r".*/rdma/rdma_(cma|verbs)\.h")
        .allowlist_file(r".*shims/older\.h")
        .blocklist_file(r".*/(bits|netinet|sys)/.*\.h") // The C library's types come from `libc`.
        .blocklist_function("__+ibv_.*") // The inline functions that the macros are made of.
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
        .map_err(|error| explain_headers(error.to_string().trim()))?;
    Ok(bindings.to_string())
}

fn explain_headers(error: &str) -> String {
    // These come with the compiler, not with the C library.
    let Some(header) =
        ["stddef.h", "stdarg.h"].into_iter().find(|name| error.contains(&format!("'{name}' file not found")))
    else {
        return format!("Cannot read rdma-core's headers: {error}. {INSTALL}");
    };
    let clang = bindgen::clang_version();
    let major = clang.parsed.map_or("VERSION".into(), |(major, _)| major.to_string());
    format!(
        "libclang ({}) cannot find {header}, which is one of clang's own headers. Install those of this version \
         (Debian, Ubuntu: `sudo apt-get install libclang-common-{major}-dev`). If they are installed, set CLANG_PATH to \
         the clang program of this version, or set BINDGEN_EXTRA_CLANG_ARGS=-resource-dir=FOLDER, where \
         FOLDER/include has {header}.",
        clang.full
    )
}

/// Hands each of the libraries' functions for which `is_late` holds to the macro `late!` of `src/sys/late.rs`, which
/// defines it in Rust. Also returns a C header that makes the shims call those definitions.
///
/// bindgen gives each function an `extern` block of its own, with or without rustfmt's spacing.
fn bind_late(bindings: &str, suffix: &str, is_late: impl Fn(&str) -> bool) -> (String, String) {
    const BLOCK: &str = "unsafe extern \"C\" {";
    let mut parts = bindings.split(BLOCK);
    let (mut rust, mut renames) = (parts.next().unwrap_or_default().to_owned(), String::new());
    for part in parts {
        let (item, rest) = part.split_once('}').expect("a block has an end");
        let name = item.split_once("pub fn ").and_then(|(_, signature)| signature.split(['(', ' ']).next());
        // Rust can define neither a variable of a library nor a function with a variable number of arguments.
        let Some(name) = name.filter(|_| !item.contains(suffix) && !item.contains("...")) else {
            rust += &format!("{BLOCK}{part}");
            continue;
        };
        // Only the shims call these.
        let is_private = name.starts_with('_') || MACROS.contains(&name);
        let item = if is_private { item.replace("pub fn ", "fn ") } else { item.to_owned() };
        if is_late(name) {
            rust += &format!("late! {{{item}}}");
            renames += &format!("#pragma redefine_extname {name} {name}{suffix}\n");
        } else if !is_private {
            rust += &format!("{BLOCK}{item}}}");
        }
        rust += rest;
    }
    (rust, renames)
}

fn compile_shims(flags: &[String], suffix: &str, out: &Path) -> Result<(), String> {
    let mut build = cc::Build::new();
    for flag in flags {
        build.flag(flag);
    }
    build
        .file(out.join("inlines.c"))
        .file("shims/macros.c")
        .include(".")
        .flag("-include")
        .flag(out.join("renames.h"))
        .define("SHIM_SUFFIX", suffix)
        // In every profile, so that a post or a poll through its shim is one load and a jump.
        .opt_level(2)
        .force_frame_pointer(false)
        .warnings(false)
        .try_compile("rdma_verbs_shims")
        .map_err(|error| format!("Cannot compile the C shims: {error}. {INSTALL}"))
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
