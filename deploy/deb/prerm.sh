#!/bin/sh
set -e
[ "$1" = remove ] || exit 0

if named=$(grep -Rls '^[^#]*/usr/lib/holdover/slurm/' /etc/slurm /run/slurm/conf/) || [ -n "$named" ]; then
    echo "holdover: Slurm drains a node whose Prolog is missing; take holdover's scripts out of: $named" >&2
    exit 1
fi
status=0
holdover wait --all --no-wait 2>/dev/null || status=$?
if [ $status = 124 ]; then
    echo "holdover: this node has jobs, which would be left unguarded. Wait for them (holdover wait --all)," >&2
    echo "or stop the agent (systemctl stop holdover) to remove it all the same." >&2
    exit 1
fi
if [ -d /run/systemd/system ]; then
    deb-systemd-invoke stop holdover.service holdover-slurm-resume.path holdover-slurm-resume.service >/dev/null || true
    holdover cleanup --config /etc/holdover/config.toml || echo "holdover: what is left goes at the next reboot" >&2
    rm -rf /run/holdover/slurm
    rmdir /run/holdover 2>/dev/null || true
fi
