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

# Prints the comment at the top of the running script, and exits.
usage() {
    sed -n '1d; /^#/!q; s/^# \?//p' "$0"
    exit 0
}
