#!/bin/bash
# Runs the named parts of the whole suite, or all of them. `list` prints them.
# A part that fails does not stop the next.
set -euo pipefail

names=()
declare -A arguments
part() {
    names+=("$1")
    arguments[$1]=${*:2}
}
# part_in_shards NAME COUNT ARGUMENTS…
part_in_shards() {
    for ((shard = 1; shard <= $2; shard++)); do part "$1-$shard" "${@:3}" "SHARD=$shard/$2"; done
}

part quick test
part tools probes-test harness-test install-test fuzz
part simulate simulate
part host SHIPPED=1 host-test browser-test churn
part batch SHIPPED=1 batch-test
for kernel in 6.1 6.12 newest; do part "vm-$kernel" SHIPPED=1 vm-test "KERNEL=$kernel"; done
part churn SHIPPED=1 cluster-churn
part_in_shards cgroupfs 6 SHIPPED=1 cluster-test
part_in_shards containerd-2 6 SHIPPED=1 cluster-test DRIVER=systemd RUNTIME=containerd-2
part_in_shards manage 6 SHIPPED=1 cluster-test DRIVER=systemd MODE=manage
# Debian has no runtime that can fail closed.
for runtime in ${RUNTIMES:-}; do
    part_in_shards "$(basename "$runtime")" 6 SHIPPED=1 cluster-test DRIVER=systemd "RUNTIME=$runtime"
done
for place in host policy vm batch; do part "sabotage-$place" sabotage "ON=$place"; done
part_in_shards sabotage-cluster 12 sabotage ON=cluster

if [ "${1:-}" = list ]; then
    for name in "${names[@]}"; do printf '%-16s make %s\n' "$name" "${arguments[$name]}"; done
    exit
fi
[ $# -gt 0 ] || set -- "${names[@]}"
for name; do
    [ -v "arguments[$name]" ] || { echo "there is no part $name; PARTS=list names them" >&2; exit 2; }
done

status=0 report=''
for name; do
    SECONDS=0 verdict=passed
    read -ra words <<<"${arguments[$name]}"
    make "${words[@]}" || verdict=FAILED status=1
    report+="$name $verdict in $(((SECONDS + 59) / 60)) min"$'\n'
done
printf '\n%s' "$report"
[ -n "${RUNTIMES:-}" ] || echo "NOT TESTED: failing closed, and CRI-O. RUNTIMES= names directories with those runtimes."
exit $status
