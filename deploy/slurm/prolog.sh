#!/bin/bash
# Slurm's Prolog: waits until the job's GPUs are really free, and holds them. It always exits with 0.
here=$(dirname "$(realpath "$0")")
# shellcheck source=deploy/slurm/common.sh
source "$here/common.sh" || exit 0
never_fail
read_settings
hold=slurm-$SLURM_JOB_ID
mkdir -p $RUN && echo "$SLURMD_NODENAME" >$RUN/node.$$ && mv $RUN/node.$$ $RUN/node

# Prints the device of each GPU, in Slurm's order. Asking the driver takes seconds, so once for each slurmd.
list_gpus() {
    local kept=$RUN/gpus started listed
    started=$(pgrep --oldest --exact slurmd)
    if [ "$(head -1 $kept 2>/dev/null)" != "slurmd $started" ]; then
        listed=$(timeout 60 slurmd -G -N "$SLURMD_NODENAME" 2>&1) || return
        { echo "slurmd $started" && grep -oP 'Gres Name=\K.*' <<<"$listed"; } >$kept.$$
        mv $kept.$$ $kept
    fi
    # Jobs share a GPU on purpose there, and the Prolog cannot tell which do.
    ! grep -qE '^(shard|mps) ' $kept || return
    # A MIG slice is its last file; the first is the whole GPU.
    grep -oP '^gpu .* File=(\S*,)?\K[^ ,]+(?= )' $kept
}

add_gpus() {
    local index
    declare -p GPUS &>/dev/null || mapfile -t GPUS < <(list_gpus)
    for index in ${SLURM_JOB_GPUS//,/ }; do
        if [[ $index =~ ^[0-9]+$ && -n ${GPUS[index]:-} ]]; then
            flags+=(--device "${GPUS[index]}")
        else
            log "GPU $index is not guarded: it is shared, or its device is unknown; see GPUS in $SETTINGS"
        fi
    done
}

# WAIT, or less. slurmd drains the node when it has to kill this script. It also answers no ping while a
# reconfigure waits for this script, and the controller would then set the node down.
patience() {
    local limit
    limit=$(prompt scontrol show config | awk '
        /^Prolog(Epilog)?Timeout *= [0-9]/ {print $3 - 25}
        /^SlurmdTimeout *= [1-9]/ {print int($3 / 2)}' | sort -n | head -1)
    limit=$((${limit:-$WAIT} - SECONDS))
    echo $((limit < 0 ? 0 : limit < WAIT ? limit : WAIT))
}

wait_for_turn() {
    local seconds sweeper
    log "waits: ${said#holdover: gave up after *: }"
    seconds=$(patience)
    # Its holder may be a job whose Epilog never ran. If this job is cancelled, that ends the wait too.
    (while kill -0 $$; do release_ended && sleep 10; done) &>/dev/null &
    sweeper=$!
    said=$(timeout $((seconds + 3)) holdover acquire "$hold" "${flags[@]}" --wait "$seconds" 2>&1)
    status=$?
    kill $sweeper
}

# A job that was requeued has the same id, and its last Epilog may not have run.
said=$(prompt holdover release "$hold" 2>&1) || { log "runs unguarded: ${said:-the agent does not answer}" && exit; }
flags=()
[ -z "${SLURM_JOB_GPUS:-}" ] || add_gpus
more_flags
said=$(prompt holdover acquire "$hold" "${flags[@]}" --no-wait 2>&1)
status=$?
[ $status != 124 ] || wait_for_turn

if [ $status = 0 ]; then
    # In a session of its own before this ends, because slurmd then kills the Prolog's process group.
    # shellcheck disable=SC2016
    setsid --wait sh -c '"$@" &' sh "$here/bind.sh" "$(printed HOLDOVER_ID "$said")" </dev/null &>/dev/null
elif [[ $status = 124 && ${ON_TIMEOUT,,} = requeue ]] && prompt scontrol requeue "$SLURM_JOB_ID"; then
    log "is requeued: ${said##*$'\n'}"
else
    log "is let through, unguarded: ${said##*$'\n'}"
fi
