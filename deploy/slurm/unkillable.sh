#!/bin/bash
# Slurm's UnkillableStepProgram: records why a step will not die. Slurm drains the node right afterwards.
# shellcheck source=deploy/slurm/common.sh
source "$(dirname "$(realpath "$0")")/common.sh" || exit 0
never_fail
read_settings
hold=slurm-$SLURM_JOB_ID report=$REPORTS/unkillable-$SLURM_JOB_ID.txt state='' reason=''
umask 077

# This runs in the job's cgroup, so it can bind a hold that is not yet, and check one that is.
bound=$(prompt holdover acquire "$hold" --cgroup-of self --no-wait 2>&1)
record="$(printed HOLDOVER_ID "$bound") $(printed HOLDOVER_CGROUP "$bound")"
if [ "$record" = ' ' ]; then
    record="unknown $bound"
elif ! read_node; then
    record="unknown the controller did not answer"
elif [[ $state = *DRAIN* ]] && ! { [[ $reason = "$KILL_FAILED"* ]] && compgen -G "$DRAINS/*" >/dev/null; }; then
    # Slurm is about to write over that reason.
    record="unknown the node was drained already: $reason"
fi
mkdir -p $DRAINS && echo "$record" >$RUN/drain.$$ && mv $RUN/drain.$$ "$DRAINS/$SLURM_JOB_ID.$SLURM_STEP_ID"

# Last, because its disk may be the one that hangs.
why=$(timeout --kill-after 1 30 holdover why "$hold" --all 2>&1)
log "step $SLURM_STEP_ID is unkillable; see $report. $(grep -m1 ' Process ' <<<"$why" | tr -s ' ')"
[[ $record != unknown* ]] || log "this drain will not be resumed: ${record#unknown }"
mkdir -p $REPORTS && printf '# %s, step %s\n%s\n\n' "$(date -Is)" "$SLURM_STEP_ID" "$why" >>"$report"
find $REPORTS -name 'unkillable-*.txt' -mtime +90 -delete
