#!/usr/bin/env bash
# Packs a static binary as a kubectl plugin, and writes the krew manifest for that archive.
#
#   krew.sh BINARY DIR
#
# DOWNLOAD_URL is where DIR will be served. Without it, install with krew's --archive.
set -euo pipefail
top=$(dirname "$0")/..
version=$("$1" --version | cut -d' ' -f2)
architecture=$(dpkg --print-architecture)
name=kubectl-holdover_${version}_linux_$architecture.tar.gz

root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
install "$1" "$root/kubectl-holdover"
install --mode 644 "$top/LICENSE" "$root"
tar --create --directory "$root" --owner 0 --group 0 --numeric-owner --mtime @0 LICENSE kubectl-holdover | gzip -9n >"$2/$name"

cat >"$2/holdover.yaml" <<EOF
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: holdover
spec:
  version: v$version
  shortDescription: Show deleted pods that still run, and who waits
  description: |
    Lists the pods that Kubernetes has forgotten and the kernel has not, explains
    why a pod waits for one, and reports the overlaps that were seen or stopped.
  caveats: The cluster needs the holdover agent.
  platforms:
    - selector:
        matchLabels: {os: linux, arch: $architecture}
      uri: ${DOWNLOAD_URL:-https://localhost}/$name
      sha256: $(sha256sum <"$2/$name" | cut -d' ' -f1)
      bin: kubectl-holdover
EOF
echo "$name"
