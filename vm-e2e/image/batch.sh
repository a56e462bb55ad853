#!/bin/bash
# Makes the guest a batch node.
#
#   batch-node up       sets it up, with two users, and loop devices that stand in for GPUs
#   batch-node slurm    starts a one-node Slurm with holdover's scripts, as the manual has it
#   batch-node second-slurmd   gives that a second node, on this machine and with the same GPUs
#   batch-node no-slurm stops that, and takes its config away
set -euo pipefail

up() {
    until systemctl is-active --quiet dbus 2>/dev/null; do sleep 0.2; done
    # Tests freeze filesystems under running jobs, for longer than the kernel would think wise.
    sysctl -q kernel.hung_task_panic=0 kernel.hung_task_timeout_secs=0
    mount --make-rshared /
    echo node >/proc/sys/kernel/hostname
    echo '127.0.0.1 localhost node' >/etc/hosts
    # Slurm resolves no address on a machine that has only loopback's own.
    ip address add 10.0.2.15/32 dev lo
    systemctl mask --quiet containerd serial-getty@ttyS0 getty@tty1
    useradd alice && useradd bob
    for gpu in 0 1 2; do
        truncate -s 1M /var/lib/gpu$gpu.img
        losetup /dev/loop$((gpu + 6)) /var/lib/gpu$gpu.img
        chmod 666 /dev/loop$((gpu + 6))
    done
}

slurm() {
    rm -f /var/log/slurm/*.log
    install -d -o slurm /var/spool/slurm{d,ctld}
    cat >/etc/slurm/slurm.conf <<EOF
ClusterName=test
SlurmctldHost=node(127.0.0.1)
SlurmUser=slurm
StateSaveLocation=/var/spool/slurmctld
SlurmdSpoolDir=/var/spool/slurmd
SlurmdLogFile=/var/log/slurm/slurmd.log
SlurmctldLogFile=/var/log/slurm/slurmctld.log
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MpiDefault=none
MailProg=/bin/true
MessageTimeout=30
KillWait=1
UnkillableStepTimeout=8
GresTypes=gpu
NodeName=node NodeAddr=127.0.0.1 Sockets=2 CoresPerSocket=2 ThreadsPerCore=2 Gres=gpu:2
PartitionName=all Nodes=node Default=YES
EOF
    grep -E '^(Prolog|Epilog|Unkillable|BatchStart)\w*=' /usr/share/doc/holdover/docs/bare-metal.md >>/etc/slurm/slurm.conf
    printf 'Name=gpu File=/dev/loop%d\n' 6 7 >/etc/slurm/gres.conf
    echo ConstrainDevices=yes >/etc/slurm/cgroup.conf
    for unit in munge slurmctld slurmd; do systemctl start $unit; done
    until [ "$(sinfo --noheader --format %T 2>/dev/null)" = idle ]; do sleep 0.5; done
}

second-slurmd() {
    systemctl stop slurmd slurmctld
    sed -i -e 's/^SchedulerParameters=/&bf_interval=1,/; s/^SlurmdSpoolDir=.*/&\/%n/; s/ Nodes=node / Nodes=ALL /' \
        -e '/^NodeName=/{p; s/=node /=second NodeHostname=node Port=6819 /}' -e '$a SlurmdPidFile=/run/slurmd-%n.pid' /etc/slurm/slurm.conf
    mkdir -p /var/spool/slurmd/{node,second}
    systemctl start slurmctld slurmd
    systemd-run --quiet --collect --unit second-slurmd --property Delegate=yes slurmd -D -N second
    until [ "$(sinfo --noheader --format '%D %T' 2>/dev/null)" = '2 idle' ]; do sleep 0.5; done
}

no-slurm() {
    systemctl stop slurmd slurmctld
    rm -rf /etc/slurm/slurm.conf /var/spool/slurm{d,ctld}
}

"$@"
