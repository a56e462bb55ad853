# shellcheck shell=bash disable=SC2034
# Settings for holdover's Slurm scripts, which read this as bash, as root. It belongs in /etc/holdover.

# The most seconds that a job waits in its Prolog. Less is used if Slurm's timeouts call for it.
#WAIT=120

# What becomes of a job after that: requeue, or run it unguarded. One that Slurm will not requeue is cancelled.
#ON_TIMEOUT=requeue

# The device of each of Slurm's GPUs, in the order of its indices; join several with commas. The default is
# what slurmd -G lists.
#GPUS=(/dev/nvidia0 /dev/nvidia1)

# More flags for holdover acquire. It has the Prolog's environment.
#more_flags() {
#    [ "$SLURM_JOB_PARTITION" != scratch ] || flags+=(--volume /scratch)
#}
