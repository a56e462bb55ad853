#!/bin/bash
# Slurm's Epilog: gives the job's hold up, and returns at once. It always exits with 0.
# shellcheck source=deploy/slurm/common.sh
source "$(dirname "$(realpath "$0")")/common.sh" || exit 0
never_fail
read_settings

said=$(prompt holdover release "slurm-$SLURM_JOB_ID" 2>&1) ||
    log "its hold is left for the agent to release: ${said:-the agent does not answer}"
