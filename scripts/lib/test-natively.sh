# shellcheck shell=bash disable=SC2154
# The part of scripts/test that runs tests on this machine. Each has a process of its own, and on the model a model of
# its own, so that none needs to wait for another.

# Prints a line for the test, with its output if that is wanted.
run_one() { # PLACE SOURCE BINARY TEST
    local log=$work/test-$BASHPID start=${EPOCHREALTIME/[.,]/} outcome=ok status=0 runner=() text
    [ "$1" = host ] || runner=("$model")
    [ "$1" != direct ] || runner=(env RDMA_VERBS_DIRECT=1 "$model")
    timeout --foreground --kill-after 10 "${limit:-600}" "${runner[@]}" "${under[@]}" "$3" --exact "$4" "${flags[@]}" \
        < /dev/null &> "$log" || status=$?
    { text=$(< "$log"); } 2> /dev/null # bash would warn of each zero byte that it leaves out.
    if [[ $1 = direct && $status != 0 && $text == *'the direct path does not serve'* ]]; then
        outcome='not served'
    elif ((status != 0)); then
        outcome="FAILED with status $status"
    elif [[ $text != *'test result: ok. 1 passed'* ]]; then
        outcome=ignored
    fi
    [[ $outcome == FAILED* || ${flags[*]} == *--nocapture* ]] && text=$'\n'"  | ${text//$'\n'/$'\n  | '}" || text=
    printf 'test %s %s on the %s ... %s (%d ms)%s\n' "${2%/main.rs}" "$4" "${1/direct/direct path}" "$outcome" \
        $(((${EPOCHREALTIME/[.,]/} - start) / 1000)) "$text"
}

# Runs a test on the model, and again on the direct path if it has asked for its path. Any other would only repeat
# itself. Asking removes the mark; see tests/support/path.rs.
run_on_both() { # SOURCE BINARY TEST
    local mark=$work/path-$BASHPID
    : > "$mark"
    RDMA_VERBS_PATH_MARK=$mark run_one model "$@"
    [ -e "$mark" ] || run_one direct "$@"
}

start_all() {
    # Most tests spend most of their time waiting.
    local place source binary name run running=0 most=${threads:-$((3 * $(nproc)))}
    for place in model direct host; do
        while IFS=$'\t' read -r source binary; do
            run=(run_one "$place")
            if grep -qF "$binary" "$work/model" && grep -qF "$binary" "$work/direct"; then
                [ "$place" = model ] || continue
                run=(run_on_both)
            fi
            "$binary" --list --format terse "${filters[@]}" > "$work/names" || echo "test $source --list ... FAILED"
            while read -r name; do
                ((running++ < most)) || wait -n
                "${run[@]}" "$source" "$binary" "${name%: test}" &
            done < "$work/names"
        done < "$work/$place"
    done
    wait
}

run_natively() {
    local model outcome=ok passed failed
    [ -s "$work/host" ] || [ -s "$work/model" ] || [ -s "$work/direct" ] || return 0
    model=$(scripts/lib/model-build) || return
    start_all | tee "$work/native"
    passed=$(grep -ac '^test .* \.\.\. ok ' "$work/native" || true)
    failed=$(grep -ac '^test .* \.\.\. FAILED' "$work/native" || true)
    ((failed == 0)) || outcome=FAILED
    echo "test result: $outcome. $passed passed; $failed failed" | tee -a "$work/native"
    cat "$work/native" >> "$work/log"
    ((failed == 0))
}
