# shellcheck shell=bash
# What scripts/demo and scripts/compare share. Comes after common.sh.

# Prints the path of a release build.
build_rverbs() {
    # shellcheck disable=SC2154
    "$root/scripts/setup" build &&
        cargo build --manifest-path "$root/Cargo.toml" --release --features cli --bin rverbs \
            --message-format json-render-diagnostics | jq -r '.executable // empty'
}

# Starts a server on a free port, and sets `server` to its address. The server ends when its input does, which works
# through ssh too, and however the calling script ends.
start_server() { # HOST RVERBS SHELL...
    local host=$1 line
    [[ $host != *:* ]] || host="[$host]"
    coproc serving { "${@:3}" "$(printf '%q ' "$2" serve --quiet "$host:0") & exec > /dev/null; cat; kill \$!"; }
    serving_process=$!
    read -r line <&"${serving[0]}" || fail "rverbs serve did not start on $1"
    # shellcheck disable=SC2034
    server=${line##* }
}

stop_server() {
    local input=${serving[1]}
    exec {input}>&-
    wait "$serving_process" || true
}
