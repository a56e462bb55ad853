#!/bin/bash
# Slurm's Prolog: waits until the job's GPUs are really free, and holds them. It always exits with 0.
here=$(dirname "$(realpath "$0")")
# shellcheck source=deploy/slurm/common.sh
source "$here/common.sh" || exit 0
never_fail
read_settings
hold=slurm-$SLURM_JOB_ID
mkdir -p $RUN && echo "$SLURMD_NODENAME" >$RUN/node.$$ && mv $RUN/node.$$ $RUN/node

# Prints the devices of each GPU on a line, in Slurm's order. Asking the driver takes seconds, so once for each slurmd.
list_gpus() {
    local kept=$RUN/gpus started listed count pattern files
    started=$(pgrep --oldest --exact slurmd)
    if [ "$(head -1 $kept 2>/dev/null)" != "slurmd $started" ]; then
        # With -v, SlurmdDebug cannot hide the list.
        listed=$(timeout 60 slurmd -G -v -N "$SLURMD_NODENAME" 2>&1) || return
        { echo "slurmd $started" && grep -oP 'Gres Name=\K.*' <<<"$listed"; } >$kept.$$
        mv $kept.$$ $kept
    fi
    # Jobs share a GPU on purpose there, and the Prolog cannot tell which do.
    ! grep -qiE '^(shard|mps) ' $kept || return
    while read -r count pattern; do
        # Slurm expands File= as it does a list of hosts. Without this record, every later index would be wrong.
        files=$(prompt scontrol show hostnames "$pattern") || return
        if ((count > 1)); then
            echo "$files"
        elif [[ $files = */nvidia-caps/* ]]; then
            # A MIG slice is its last file; the others are the GPU and the instance around it.
            echo "${files##*$'\n'}"
        else
            paste --serial --delimiters , <<<"$files"
        fi
    done < <(sed -nE 's/^gpu .*Count=([0-9]+) .*File=([^ ]+) .*/\1 \2/Ip' $kept)
}

# Whether a file is one GPU's own, and not a control node, nor one that MultipleFiles= gives to several.
is_own() {
    local gpu users=0
    for gpu in "${GPUS[@]}"; do [[ ,$gpu, != *,"$1",* ]] || users=$((users + 1)); done
    [[ $users = 1 && ! $1 =~ ^/dev/(kfd|nvidiactl|nvidia-uvm.*|nvidia-modeset)$ ]]
}

add_gpus() {
    local index file before
    declare -p GPUS &>/dev/null || mapfile -t GPUS < <(list_gpus)
    for index in ${SLURM_JOB_GPUS//,/ }; do
        before=${#flags[@]}
        [[ ! $index =~ ^[0-9]+$ ]] || for file in ${GPUS[index]//,/ }; do
            ! is_own "$file" || flags+=(--device "$file")
        done
        ((${#flags[@]} > before)) || log "GPU $index is not guarded: it is shared, or its device is unknown; see GPUS in $SETTINGS"
    done
}

# What scontrol takes for this job and no other. An array's own id is also one task's, and stands for all.
own_id() {
    local shown
    [ -z "${SLURM_HET_JOB_ID:-}" ] || { echo "$SLURM_HET_JOB_ID" && return; }
    shown=$(prompt squeue --all --noheader --array --states all --jobs "$SLURM_JOB_ID" --format '%A %i %T') || return
    awk -v id="$SLURM_JOB_ID" '$1 == id && $3 != "PENDING" {print $2; exit}' <<<"$shown"
}

# Requeues the job or, if Slurm will not, as for srun, tells its user why and cancels it.
turn_away() {
    local id refusal
    id=$(own_id) || return
    [ -n "$id" ] || return 0
    # Incomplete leaves alone a job that another node has requeued, or its user has cancelled.
    if refusal=$(prompt scontrol requeue Incomplete "$id" 2>&1); then
        log "is requeued: $1"
    else
        [[ $refusal =~ Only\ batch\ jobs|presently\ disabled ]] || return
        prompt scontrol notify "$SLURM_JOB_ID" "holdover: cancelled on $SLURMD_NODENAME: ${1#holdover: }"
        prompt scontrol update JobId="$id" AdminComment="$1"
        prompt scancel "$id" || return
        log "is cancelled: $1"
    fi
    # slurmd starts a batch script when this ends, unless the controller's order has reached it.
    sleep 2
}

# The same until the controller answers, for 10 minutes or as long as PrologTimeout allows.
insist() {
    local limit
    limit=$(awk '/^Prolog(Epilog)?Timeout *= [0-9]/ {print $3 - 25}' <<<"$config" | sort -n | head -1)
    limit=${limit:-$((SECONDS + 600))}
    until turn_away "$1"; do
        ((SECONDS < limit)) || return
        sleep 2
    done
}

# WAIT, or less. slurmd drains the node when it has to kill this script. It also answers no ping while a
# reconfigure waits for this script, and the controller would then set the node down.
wait_seconds() {
    local limit
    limit=$(awk '
        /^Prolog(Epilog)?Timeout *= [0-9]/ {print $3 - 25}
        /^SlurmdTimeout *= [1-9]/ {print int($3 / 2)}' <<<"$config" | sort -n | head -1)
    limit=$((${limit:-$WAIT} - SECONDS))
    echo $((limit < 0 ? 0 : limit < WAIT ? limit : WAIT))
}

wait_for_turn() {
    local seconds sweeper
    log "waits: ${said#holdover: gave up after *: }"
    config=$(prompt scontrol show config)
    seconds=$(wait_seconds)
    # Its holder may be a job whose Epilog never ran. If this job is cancelled, that ends the wait too.
    (while kill -0 $$; do release_ended && sleep 10; done) &>/dev/null &
    sweeper=$!
    said=$(timeout $((seconds + 5)) holdover acquire "$hold" "${flags[@]}" --wait "$seconds" 2>&1)
    status=$?
    kill $sweeper
}

# A job that was requeued has the same id, and its last Epilog may not have run.
until said=$(prompt holdover release "$hold" 2>&1); do
    # The agent may be restarting.
    ((SECONDS < 5)) || { log "runs unguarded: ${said:-the agent does not answer}" && exit; }
    sleep 0.5
done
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
elif [[ $status != 124 || ${ON_TIMEOUT,,} != requeue ]] || ! insist "${said##*$'\n'}"; then
    log "is let through, unguarded: ${said##*$'\n'}"
fi
