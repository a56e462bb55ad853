#!/bin/sh
set -e
case $1 in configure | abort-*) ;; *) exit 0 ;; esac

getent group holdover >/dev/null || groupadd --system holdover
# It is true at the first install too, so an operator's choice to disable the unit lasts.
if deb-systemd-helper --quiet was-enabled holdover.service; then
    deb-systemd-helper enable holdover.service >/dev/null || true
else
    deb-systemd-helper update-state holdover.service >/dev/null || true
fi
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
    systemctl kill --signal HUP systemd-logind.service 2>/dev/null || true
    # The old agent has run until now. Jobs go on through the restart, and waiters keep their place.
    if [ "$1" = configure ] && [ -n "$2" ]; then action=restart; else action=start; fi
    deb-systemd-invoke $action holdover.service || echo "holdover did not start; see: journalctl -u holdover" >&2
fi
