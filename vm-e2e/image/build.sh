#!/usr/bin/env bash
# Builds one part of the test machine from Debian's packages. The harness runs it, as root.
#
#   build.sh base DIR                 QEMU, and the guest's disk
#   build.sh node DIR                 another disk, with containerd, systemd and Slurm
#   build.sh kernel DIR BASE SUITE    that suite's kernel, its modules and an initramfs
#   build.sh containerd DIR BASE      the programs of containerd 2, from Debian's next release
#
# HOLDOVER_DEBIAN_MIRROR replaces mmdebstrap's mirror.
set -euo pipefail

SUITE=trixie
NEXT_SUITE=forky
KEYRING=/usr/share/keyrings/debian-archive-keyring.gpg
GUEST_PACKAGES=busybox-static,debian-archive-keyring,e2fsprogs,fdisk,iproute2,kmod,mount,procps,psmisc,strace
NODE_PACKAGES=conmon,containerd,containernetworking-plugins,crun,dbus,iptables,nfs-kernel-server,runc,skopeo,systemd
BATCH_PACKAGES=libpam-systemd,man-db,munge,openssh-client,openssh-server,slurm-client,slurmctld,slurmd

here=$(dirname "$(realpath "$0")")
dir=$2

bootstrap() {
    mmdebstrap --quiet --keyring=$KEYRING "${@:2}" $SUITE "$1" ${HOLDOVER_DEBIAN_MIRROR:+"$HOLDOVER_DEBIAN_MIRROR"}
}

base() {
    "$here/../../scripts/need.sh" mmdebstrap debian-archive-keyring cpio e2fsprogs kmod xz-utils
    # QEMU 7.2, which Debian 12 has, panics a guest that patches its own code, as attaching a probe does.
    bootstrap qemu --variant=extract --include=qemu-system-x86
    disk 1G $GUEST_PACKAGES
}

disk() {
    bootstrap root --variant=essential --include="$2"
    # Only the tests that log in start it.
    rm -f root/etc/systemd/system/*.wants/ssh*
    mkdir -p root/usr/lib/modules root/share
    mke2fs -qt ext4 -d root root.img "$1" >/dev/null
    cp root/usr/bin/busybox root/etc/apt/sources.list root$KEYRING .
    rm -rf root
}

# apt with its own sources and state, and nothing of the host's but its proxy settings.
private_apt() {
    "$1" -qq -o Dir::State="$PWD/apt" -o Dir::State::status=/dev/null -o Dir::Cache="$PWD/apt" \
        -o Dir::Etc::SourceList="$PWD/apt/sources.list" -o Dir::Etc::SourceParts=/dev/null \
        -o Dir::Etc::PreferencesParts=/dev/null -o APT::Sandbox::User=root -o APT::Architecture=amd64 "${@:2}"
}

use_suite() {
    local base=$1 suite=$2 mirror
    mirror=$(grep -om1 '[a-z]*://[^ ]*' "$base/sources.list")
    mkdir -p apt/lists/partial
    echo "deb [signed-by=$base/$(basename $KEYRING)] $mirror $suite main" >apt/sources.list
    private_apt apt-get update
}

containerd() {
    use_suite "$1" $NEXT_SUITE
    private_apt apt-get download containerd
    dpkg-deb -x ./*.deb tree
    mv tree/usr/bin/* .
    rm -rf apt tree ./*.deb
}

kernel() {
    local base=$1 packages version
    use_suite "$base" "$2"
    # Newer kernels come as several packages.
    mapfile -t packages < <(private_apt apt-cache depends --recurse --important linux-image-amd64 |
        grep -E '^linux-(base|image|binary|modules)-[0-9].*-amd64$')
    private_apt apt-get download "${packages[@]}"
    for package in ./*.deb; do dpkg-deb -x "$package" tree; done
    [ -d tree/lib ] || ln -s usr/lib tree/lib
    version=$(basename tree/lib/modules/*)
    cp -L "$(find tree -name 'vmlinuz*' -type f -print -quit)" vmlinuz
    depmod -b tree "$version"

    # The root filesystem and the share need modules, in this order.
    mkdir -p initrd/{modules,new,dev}
    cp "$base/busybox" initrd/ && install "$here/initramfs.sh" initrd/init
    modprobe -d "$PWD/tree" -S "$version" -C /dev/null --show-depends -a virtio_pci virtio_blk ext4 9p 9pnet_virtio |
        awk '$1 == "insmod" && !seen[$2]++ {print 10 + n++, $2}' |
        while read -r place module; do xz -dcf "$module" >"initrd/modules/$place.ko"; done
    (cd initrd && find . | cpio --quiet -oH newc) >initrd.cpio
    mv tree/lib/modules modules
    rm -rf apt initrd tree ./*.deb
}

PATH=$PATH:/usr/sbin
rm -rf "$dir.part" && mkdir -p "$dir.part" && cd "$dir.part"
case $1 in
base) base ;;
node) disk 6G $GUEST_PACKAGES,$NODE_PACKAGES,$BATCH_PACKAGES ;;
kernel) kernel "$3" "$4" ;;
containerd) containerd "$3" ;;
*) echo "build.sh: no part $1" >&2 && exit 2 ;;
esac
chown -hR --reference="$(dirname "$dir")" .
mv "$dir.part" "$dir"
