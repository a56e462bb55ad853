#!/bin/bash
# Resumes this node if its drain is one that unkillable.sh recorded, once the kernel has let those jobs go.
# It waits for as long as that takes. If it fails, run it again; holdover-slurm-resume.path does both.
# shellcheck source=deploy/slurm/common.sh
source "$(dirname "$(realpath "$0")")/common.sh"
read_settings
shopt -s nullglob
cgroups=$(findmnt --noheadings --first-only --types cgroup2 --output TARGET) || exit
records=() state='' reason=''

finish() {
    log "$*"
    rm -f "${records[@]}"
    exit 0
}

# Until no more have come meanwhile.
while all=("$DRAINS"/*) && [ "${all[*]}" != "${records[*]}" ]; do
    records=("${all[@]}")
    for record in "${records[@]}"; do
        read -r id cgroup <"$record"
        [ "$id" != unknown ] || continue
        holdover wait "$id" || exit
        # The agent may have lost its state.
        while grep -qsx 'populated 1' "$cgroups$cgroup/cgroup.events"; do sleep 5; done
    done
done
[ ${#records[@]} -gt 0 ] || exit 0

read_node || exit
[[ $state = *DRAIN* ]] || finish "the node is no longer drained"
! doubt=$(grep -h -m1 '^unknown' "${records[@]}") || finish "the node stays drained: ${doubt#unknown }"
[[ $state != *DOWN* && $state != *REBOOT* && $reason = "$KILL_FAILED"* ]] || finish "the node stays $state: $reason"
# Later releases of Slurm name the job.
if [[ $reason =~ JobId=([0-9]+) ]] && ! compgen -G "$DRAINS/${BASH_REMATCH[1]}.*" >/dev/null; then
    finish "the node stays drained for a job that was not recorded: $reason"
fi
prompt scontrol update NodeName="$(node_name)" State=RESUME || exit
finish "the node is resumed: the kernel has let its unkillable jobs go"
