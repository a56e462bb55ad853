#!/bin/bash
# Makes the guest a Kubernetes node.
#
#   node up cgroupfs|systemd NAME IP  sets it up, with that cgroup driver
#   node start|stop runtime|kubelet
#   node import ARCHIVE               gives the runtime an image
#   node require plugin|nothing       restarts the runtime with stdin added to its config, or without that again
#   node policy static|none           gives the kubelet that CPU policy
#   node nfs                          serves /export over NFS 4, to itself and as 10.0.2.1 to both nodes
set -euo pipefail

# The harness puts another runtime than the disk's first on the PATH.
if command -v crio >/dev/null; then runtime=crio; else runtime=containerd; fi
cri=/run/$runtime/$runtime.sock

start() {
    local program=${1/runtime/$runtime} args=()
    [ "$1" != kubelet ] || args=(--config /etc/kubernetes/kubelet.yaml --kubeconfig /share/kubeconfig
        --node-ip "$(cat /etc/kubernetes/address)")
    ! pgrep -x "$program" >/dev/null || return 0
    local detach=(setsid --fork) log=/var/log/$1.log
    # As in containerd's own unit. systemd turns the cpuset controller on only for a service that asks.
    [ ! -d /run/systemd/system ] || detach=(systemd-run --quiet --collect --setenv=PATH
        --property={Delegate=yes,KillMode=process,StandardOutput=append:"$log"})
    # The host has fewer CPUs than the guest, and Go's idle threads spin.
    "${detach[@]}" env GOMAXPROCS=2 "$program" "${args[@]}" >>"$log" 2>&1
    local check=(ctr version)
    [ "$program" != crio ] || check=(crio status info)
    [ "$program" != kubelet ] || check=(busybox wget -qO- http://127.0.0.1:10248/healthz)
    until "${check[@]}" >/dev/null 2>&1; do
        sleep 0.5
        pgrep -f "^(env .*)?$program( |$)" >/dev/null || { tail "$log" && return 1; }
    done
}

stop() {
    local program=${1/runtime/$runtime}
    pkill -x "$program" || true
    while pgrep -x "$program" >/dev/null; do sleep 0.1; done
}

import() {
    if [ $runtime = containerd ]; then
        ctr --namespace k8s.io images import "$1" >/dev/null
    else
        local name
        name=$(tar -xOf "$1" manifest.json | cut -d'"' -f8)
        skopeo --insecure-policy copy --quiet "oci-archive:$1" "containers-storage:$name"
    fi
}

require() {
    local config=/etc/containerd/config.toml
    [ $runtime = containerd ] || config=/etc/crio/crio.conf
    if [ "$1" = nothing ]; then
        mv $config.usual $config 2>/dev/null || return 0
    else
        cp $config $config.usual
        cat >>$config
    fi
    stop runtime
    start runtime
}

policy() {
    ! grep -qx "cpuManagerPolicy: $1" /etc/kubernetes/kubelet.yaml || return 0
    stop kubelet
    sed -i "s/^cpuManagerPolicy:.*/cpuManagerPolicy: $1/" /etc/kubernetes/kubelet.yaml
    rm /var/lib/kubelet/cpu_manager_state
    start kubelet
}

nfs() {
    ! mountpoint -q /export || return 0
    mkdir -p /export
    mount -t tmpfs export /export
    modprobe nfsd
    # A delegation to a node that is then powered off would hold up whoever looks at its file.
    sysctl -q fs.leases-enable=0
    mountpoint -q /proc/fs/nfsd || mount -t nfsd nfsd /proc/fs/nfsd
    exportfs -o rw,insecure,no_root_squash,fsid=0 {127.0.0.1,10.0.2.1}:/export
    { rpc.mountd -N 3 && nfsdcld && rpc.nfsd -N 3 --grace-time 10; } >>/var/log/nfs.log 2>&1
}

configure_containerd() {
    cat >/etc/containerd/config.toml <<EOF
version = 2
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/workload:1"
  disable_apparmor = true
  enable_cdi = true
  cni.bin_dir = "/usr/lib/cni"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  options.SystemdCgroup = $([ "$1" = systemd ] && echo true || echo false)
[plugins."io.containerd.nri.v1.nri"]
  disable = false
EOF
}

configure_crio() {
    cat >/etc/crio/crio.conf <<EOF
[crio.runtime]
cgroup_manager = "$1"
conmon_cgroup = "pod"
default_runtime = "crun"
pinns_path = "$(command -v pinns)"
[crio.runtime.runtimes.crun]
runtime_path = "/usr/bin/crun"
[crio.image]
pause_image = "localhost/workload:1"
pause_command = ""
[crio.network]
plugin_dirs = ["/usr/lib/cni"]
EOF
}

configure_network() {
    cat >/etc/cni/net.d/10-bridge.conflist <<EOF
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "cni0", "isGateway": true,
  "ipam": {"type": "host-local", "ranges": [[{"subnet": "10.88.0.0/24"}]]}}]}
EOF
}

configure_kubelet() {
    cat >/etc/kubernetes/kubelet.yaml <<EOF
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: $1
containerRuntimeEndpoint: unix://$cri
cpuManagerPolicy: static
reservedSystemCPUs: 0-1
staticPodPath: /etc/kubernetes/manifests
resolvConf: ""
makeIPTablesUtilChains: false
localStorageCapacityIsolation: false
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
EOF
}

# The first VFIO group goes to pods as a device node, and the second by its CDI name. The DRA driver has the loop device.
offer_devices() {
    local groups=(/dev/vfio/[0-9]*)
    # QEMU's root bus is in no NUMA node.
    echo 0 >/sys/bus/pci/devices/0000:00:10.0/numa_node
    echo 1 >/sys/bus/pci/devices/0000:00:11.0/numa_node
    cat >/etc/cdi/test.json <<EOF
{"cdiVersion": "0.6.0", "kind": "holdover.test/edu", "devices": [{"name": "second",
  "containerEdits": {"deviceNodes": [{"path": "${groups[1]}"}, {"path": "/dev/vfio/vfio"}]}}]}
EOF
    cat >/etc/cdi/dra.json <<EOF
{"cdiVersion": "0.6.0", "kind": "holdover.test/dra", "devices": [{"name": "loop",
  "containerEdits": {"deviceNodes": [{"path": "/dev/loop0"}]}}]}
EOF
    setsid --fork dra-driver "$1" holdover.test/dra=loop >>/var/log/dra-driver.log 2>&1
    setsid --fork device-plugin "vfio=${groups[0]}" cdi=holdover.test/edu=second \
        "shared=$(losetup --find --show /var/lib/shared.img)" >>/var/log/device-plugin.log 2>&1
}

up() {
    [ "$1" != systemd ] || until systemctl is-active --quiet dbus 2>/dev/null; do sleep 0.2; done
    mount --make-rshared /
    mkdir -p /run/traces /etc/{containerd,crio,cdi,cni/net.d,kubernetes/manifests}
    modprobe -a virtio_net overlay
    echo 16 >/proc/sys/vm/nr_hugepages
    echo "$2" >/proc/sys/kernel/hostname
    echo "127.0.0.1 localhost $2" >/etc/hosts
    echo "$3" >/etc/kubernetes/address
    : >/etc/resolv.conf
    [ -s /etc/machine-id ] || tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id
    ip link set eth0 up
    ip address add "$3/24" dev eth0
    ip route add default via 10.0.2.1
    "configure_$runtime" "$1"
    configure_network
    ln -s "$cri" /run/cri.sock
    configure_kubelet "$1"
    truncate -s 1M /var/lib/shared.img
    offer_devices "$2"
    setsid --fork seal /usr/sbin/runc >>/var/log/seal.log 2>&1
    start runtime
    for image in /share/*.tar; do import "$image"; done
    start kubelet
}

"$@"
