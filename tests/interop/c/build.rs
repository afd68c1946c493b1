//! Compiles `side.c` against the rdma-core that the crate uses.

fn main() -> Result<(), pkg_config::Error> {
    println!("cargo::rerun-if-changed=side.c");
    let mut build = cc::Build::new();
    for name in ["librdmacm", "libibverbs"] {
        build.includes(pkg_config::Config::new().print_system_libs(false).probe(name)?.include_paths);
    }
    build.file("side.c").compile("interop_side");
    Ok(())
}
