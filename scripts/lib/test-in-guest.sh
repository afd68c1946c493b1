# shellcheck shell=bash disable=SC2154
# The part of scripts/test that runs test binaries in the guest: all in one boot, one after another.

run_in_guest() {
    local source binary seconds count total=60 steps=''
    while IFS=$'\t' read -r source binary; do
        seconds=${limit:-$(setting "$source" timeout)}
        seconds=${seconds:-600}
        count=$(setting "$source" threads)
        count=${count:-$threads}
        total=$((total + seconds + 10))
        steps+="step $(printf '%q ' "$source" "$seconds" "${under[@]}" "$binary" "${filters[@]}" "${flags[@]}" \
            ${count:+"--test-threads=$count"})"$'\n'
    done < "$work/guest"
    [ -n "$steps" ] || return 0
    scripts/lab "${lab_options[@]}" --timeout "$total" bash -c "$(declare -f step report); failures=; $steps report" |
        tee -a "$work/log"
}

# These two run where the devices are.
# shellcheck disable=SC2317
step() { # LABEL SECONDS COMMAND...
    local status=0
    echo "     Running $1 on ${RDMA_VERBS_DEVICES}"
    timeout --kill-after 10 "${@:2}" < /dev/null 2>&1 || status=$?
    ((status != 124)) || echo "$1 was stopped after $2 s"
    ((status == 0)) || failures+=" $1 (status $status)"
}

# shellcheck disable=SC2317
report() {
    [ -z "$failures" ] || echo "failed:$failures"
    [ -z "$failures" ]
}
