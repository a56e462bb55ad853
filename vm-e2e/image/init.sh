#!/bin/bash
# The guest's first process: sets the machine up, then runs the harness's scripts one by one.
export PATH=/opt/holdover:/usr/sbin:/usr/bin HOME=/root HOLDOVER_BIN=/opt/holdover/holdover
set -e
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t devtmpfs dev /dev
mkdir -p /dev/{pts,shm} /opt/holdover
ln -s /proc/self/fd /dev/fd
mount -t devpts pts /dev/pts
for dir in /dev/shm /run /tmp /opt/holdover; do mount -t tmpfs tmpfs $dir; done
mount -t cgroup2 cgroup /sys/fs/cgroup
mount -t bpf bpf /sys/fs/bpf
ip link set lo up
# Modules that the kernel asks for by itself come through /sbin/modprobe.
modprobe -a virtio_console
bash /share/prepare.sh
cp -r /share/bin/. /opt/holdover/
set +e

if grep -qw holdover.shell /proc/cmdline; then
    echo "holdover, workload and the test programs are on PATH. Leave the shell to power off."
    setsid --ctty --wait bash --norc <>/dev/ttyS0 >&0 2>&0
    exec busybox poweroff -f
fi

# A deadlock in the kernel ends the machine, with every blocked task's stack on the console.
dmesg --console-level info
sysctl -q kernel.hung_task_timeout_secs=60 kernel.hung_task_panic=1 kernel.panic_print=1

serve() {
    until port=$(compgen -G '/dev/vport*p1'); do sleep 0.1; done
    exec 3<>"$port"
    printf '\0%d\n' 0 >&3
    # A script comes with a NUL after it. Its output goes back, then a line with a NUL and its status.
    while IFS= read -r -d '' script <&3; do
        bash -c "$script" </dev/null >&3 2>&1 3>&-
        printf '\0%d\n' $? >&3
    done
}

if grep -qw holdover.systemd /proc/cmdline; then
    serve &
    exec /usr/lib/systemd/systemd --unit=dbus.service
fi
serve
