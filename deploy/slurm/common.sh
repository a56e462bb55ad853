# shellcheck shell=bash disable=SC2034
# What holdover's Slurm scripts share. Slurm gives them no PATH, and shows their output to nobody.
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin${PATH:+:$PATH} LC_ALL=C

SETTINGS=/etc/holdover/slurm.sh
RUN=/run/holdover/slurm
DRAINS=$RUN/drains
REPORTS=/var/log/holdover
KILL_FAILED='Kill task failed'
WAIT=120
ON_TIMEOUT=requeue
more_flags() { :; }

# A Prolog or an Epilog that fails drains the node, so each calls this first.
never_fail() { trap 'exit 0' EXIT; }

log() { logger --tag holdover-slurm -- "${SLURM_JOB_ID:+job $SLURM_JOB_ID: }$*"; }

# Runs a command that should answer at once.
prompt() { timeout --kill-after 1 10 "$@"; }

read_settings() {
    # shellcheck source=/dev/null
    [ ! -e $SETTINGS ] || source <(sed 's/\r$//; 1s/^\xef\xbb\xbf//' $SETTINGS) || log "$SETTINGS has an error"
    [[ $WAIT =~ ^(0|[1-9][0-9]{0,5})$ ]] || { log "WAIT in $SETTINGS is not a number of seconds; using 120" && WAIT=120; }
    [[ ${ON_TIMEOUT,,} =~ ^(requeue|run)$ ]] || { log "ON_TIMEOUT in $SETTINGS is not requeue or run; using requeue" && ON_TIMEOUT=requeue; }
}

# Only the Prolog and the Epilog are told it.
node_name() { if [ -n "${SLURMD_NODENAME:-}" ]; then echo "$SLURMD_NODENAME"; else cat $RUN/node; fi; }

# Sets `state` and `reason` to what the controller has for this node.
read_node() {
    local shown
    shown=$(prompt scontrol show node "$(node_name)") || return
    state=$(sed -n 's/^ *State=\([^ ]*\).*/\1/p' <<<"$shown")
    reason=$(sed -n 's/^ *Reason=//p' <<<"$shown")
}

# The value of one of the variables that holdover acquire has printed.
printed() { sed -n "s/^$1=//p" <<<"$2" | tr -d "'"; }

# Releases the holds of jobs that Slurm no longer runs here. Each still drains until it is gone.
release_ended() {
    local holds running job
    # In this order, so that a job that starts meanwhile is not taken for one that has ended.
    holds=$(prompt holdover status -o json | grep -oP '"name":"slurm-\K[0-9]+(?=")') || return 0
    running=$(prompt squeue --all --noheader --nodelist "$(node_name)" --format '%A %T' \
        --states CONFIGURING,RUNNING,SUSPENDED,STOPPED,RESIZING,SIGNALING,COMPLETING) || return 0
    # Another job that is being killed still has its Epilog to come. This one cannot end until its Prolog has.
    running=$(grep -vx "$SLURM_JOB_ID COMPLETING" <<<"$running" | cut -d' ' -f1)
    for job in $holds; do
        if ! grep -qx "$job" <<<"$running" && prompt holdover release "slurm-$job" -o json | grep -q '"id":"'; then
            log "released the hold of job $job, which Slurm no longer runs here"
        fi
    done
}

# Binds a hold to this job's cgroup, if the job has a process yet.
bind_to_job() {
    local pid
    for pid in $(prompt scontrol listpids "$SLURM_JOB_ID" 2>/dev/null | awk '$1 ~ /^[0-9]+$/ && n++ < 3 {print $1}'); do
        refusal=$(prompt holdover acquire "$1" --cgroup-of "$pid" --no-wait 2>&1) && return
    done
    return 1
}
