# shellcheck shell=bash
# The release that every later one must stay compatible with. Comes after common.sh.

release=7e74600

# Unpacks it under the target folder, once, and sets `released` to that place.
unpack_release() {
    # shellcheck disable=SC2154
    target=$(readlink -m "${CARGO_TARGET_DIR:-$root/target}")
    released=$target/released-$release
    [ ! -e "$released" ] || return 0
    "$root/scripts/setup" build package
    mkdir -p "$released.new"
    git -C "$root" -c safe.directory="$root" archive "$release" | tar -C "$released.new" -x ||
        fail "cannot find the commit $release. This needs a clone with its history: try 'git fetch --unshallow'."
    # It shares this tree's built dependencies, so no package or program of its own may have the name of one here.
    sed -i -e 's/^version = "0\.1\.0"$/version = "0.1.0+released"/' -e '/^interop-c = /d' \
        -e '/^\[\[bin\]\]/ { s/.*/[[example]]/; n; s|.*|name = "released-rverbs"\npath = "src/bin/rverbs/main.rs"| }' \
        -e 's/^\[package\]$/[workspace]\nexclude = ["tests", "fuzz"]\n\n&\nautobins = false/' "$released.new/Cargo.toml"
    mv "$released.new" "$released"
}
