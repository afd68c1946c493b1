# shellcheck shell=bash
# What every script starts from.

# The checkout.
# shellcheck disable=SC2034
root=$(readlink -f "$(dirname "${BASH_SOURCE[0]}")/../..")
# What is downloaded or compiled once for a machine.
# shellcheck disable=SC2034
lab_cache=$(readlink -m "${LAB_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/rdma-verbs-lab}")
PATH=$PATH:/usr/sbin:/sbin

say() { echo "${0##*/}: $*" >&2; }

# 125 is the status that env and timeout keep for their own failures, apart from those of the command they run.
fail() {
    say "$@"
    exit 125
}

# If this machine is not Debian 12 on x86-64, prints what it is and succeeds.
not_debian_12() (
    # shellcheck disable=SC1091
    . /etc/os-release 2> /dev/null || true
    [ "${ID:-} ${VERSION_ID:-} $(uname -m)" != 'debian 12 x86_64' ] || return
    echo "this is ${PRETTY_NAME:-an unknown system} on $(uname -m)"
)

# If the guest is needed and cannot run here, prints why and succeeds. It is made of Debian 12's packages.
no_guest() {
    local system
    [ -z "${RDMA_VERBS_DEVICES:-}" ] && system=$(not_debian_12) || return
    echo "the guest needs Debian 12 on x86-64, and $system"
}

# shellcheck disable=SC2034
for_the_guest='The Dockerfile runs it on any x86-64 Linux, and RDMA_VERBS_DEVICES names real devices in its place.'

# Prints the comment at the top of the running script, and exits.
usage() {
    sed -n '1d; /^#/!q; s/^# \?//p' "$0"
    exit 0
}
