#!/usr/bin/env bash
# Builds a static binary, a Debian package of it, and the kubectl plugin with its krew manifest.
#
#   dist.sh DIR [REVISION]
#
# HOLDOVER_STATIC_BIN names a static binary to pack, instead of building one. DEBFULLNAME and DEBEMAIL
# name the package's maintainer. The same files give the same bytes.
set -euo pipefail
umask 022
mkdir -p "$1"
out=$(realpath "$1")
cd "$(dirname "$0")/.."
scripts/need.sh dpkg gzip

root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
binary=$root/usr/bin/holdover
mkdir -p "$root"/{DEBIAN,usr/bin}
if [ -n "${HOLDOVER_STATIC_BIN:-}" ]; then install "$HOLDOVER_STATIC_BIN" "$binary"; else deploy/static.sh "$binary"; fi
version=$("$binary" --version | cut -d' ' -f2)
architecture=$(dpkg --print-architecture)

# put MODE DIR FILE...
put() { install -D --mode "$1" --target-directory "$root/$2" "${@:3}"; }
completions() { "$binary" completions "$1" | install -D --mode 644 /dev/stdin "$root/usr/share/$2"; }

ln -s holdover "$root/usr/bin/kubectl-holdover"
put 644 etc/holdover deploy/systemd/config.toml deploy/slurm/slurm.sh
put 644 usr/lib/systemd/system deploy/systemd/holdover*
install -D --mode 644 deploy/systemd/logind.conf "$root/usr/lib/systemd/logind.conf.d/holdover.conf"
put 755 usr/lib/holdover/slurm deploy/slurm/{prolog,bind,epilog,unkillable,resume}.sh
put 644 usr/lib/holdover/slurm deploy/slurm/common.sh
put 644 usr/share/holdover deploy/chart/{alerts.yaml,dashboard.json} deploy/systemd/example.service agent/api/proto/holdover/v1/holdover.proto
put 644 usr/share/doc/holdover README.md CHANGELOG.md
put 644 usr/share/doc/holdover/docs docs/*
put 644 usr/share/doc/holdover deploy/deb/copyright
"$binary" manual "$root/usr/share/man/man1"
gzip -9n "$root"/usr/share/man/man1/*
completions bash bash-completion/completions/holdover
completions zsh zsh/vendor-completions/_holdover
completions fish fish/vendor_completions.d/holdover.fish

for script in postinst prerm postrm; do install deploy/deb/$script.sh "$root/DEBIAN/$script"; done
(cd "$root" && find etc -type f | sort | sed 's|^|/|' >DEBIAN/conffiles && find usr -type f | sort | xargs md5sum >DEBIAN/md5sums)
cat >"$root/DEBIAN/control" <<EOF
Package: holdover
Version: $version-${2:-1}
Architecture: $architecture
Maintainer: ${DEBFULLNAME:-holdover} <${DEBEMAIL:-root@localhost}>
Installed-Size: $(du -sk --apparent-size --exclude DEBIAN "$root" | cut -f1)
Depends: init-system-helpers, passwd, procps
Suggests: slurmd
Section: admin
Priority: optional
Description: keeps CPUs, devices and volumes held until their owner is gone
 A node agent that takes the kernel as ground truth. The next job waits instead
 of failing, is told who it waits for, and starts the moment they are free.
EOF

chmod 755 "$root"
package=$out/holdover_$version-${2:-1}_$architecture.deb
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)} \
    dpkg-deb --root-owner-group -Zgzip --build "$root" "$package" >/dev/null
install "$binary" "$out/holdover"
plugin=$(deploy/krew.sh "$binary" "$out")
(cd "$out" && sha256sum holdover "${package##*/}" "$plugin" >SHA256SUMS)
printf '%s\n' "$out/holdover" "$package"
