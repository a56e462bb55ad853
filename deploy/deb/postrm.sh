#!/bin/sh
set -e

# The group stays, as is usual: files may belong to it.
if [ "$1" = purge ]; then
    deb-systemd-helper purge holdover.service >/dev/null || true
    rm -f /etc/systemd/system/multi-user.target.wants/holdover-slurm-resume.path
    rm -rf /var/lib/holdover /var/log/holdover
fi
if [ "$1" = remove ] && [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
fi
