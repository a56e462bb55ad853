#!/bin/bash
# bind.sh ID: binds a hold to its job's cgroup, as soon as the job has a task.
#
# The Prolog starts it, because the cgroup is made later and a TaskProlog is not root.
# shellcheck source=deploy/slurm/common.sh
source "$(dirname "$(realpath "$0")")/common.sh"

tenths=1 refusal=
until bind_to_job "$1"; do
    # The hold has finished, so the job has.
    ! prompt holdover wait "$1" --no-wait || exit 0
    if ((SECONDS > 3600)); then
        log "its hold is not bound, so its processes are not waited for: ${refusal:-it has had none here}"
        exit 1
    fi
    # It may have ended before its start, with no Epilog.
    ((tenths < 600)) || release_ended
    sleep $((tenths / 10)).$((tenths % 10))
    tenths=$((tenths < 300 ? tenths * 2 : 600))
done
