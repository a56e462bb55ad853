#!/usr/bin/env bash
# Installs the committed source with cargo, from a git URL and outside the checkout, and plays the demo with that binary.
# Its arguments are the command that gives root, if one is needed.
set -euo pipefail
cd "$(dirname "$0")/.."
source=$PWD target=$(realpath "${CARGO_TARGET_DIR:-target}")

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
env -u CARGO_TARGET_DIR cargo install --locked --git "file://$source" --root "$work" holdover
HOLDOVER_BIN=$work/bin/holdover "$@" "$target/debug/demo"
