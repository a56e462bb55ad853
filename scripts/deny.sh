#!/usr/bin/env bash
# Checks the licences, sources and duplicates of every dependency. With the crates fetched, it needs no network.
set -euo pipefail
cd "$(dirname "$0")/.."

prefix=${HOLDOVER_CACHE:-$HOME/.cache/holdover}/cargo-deny
PATH=$PATH:$prefix/bin
if ! command -v cargo-deny >/dev/null; then
    if command -v micromamba >/dev/null; then
        micromamba create --yes --quiet --channel conda-forge --prefix "$prefix" cargo-deny=0.19
    else
        cargo install --locked --root "$prefix" cargo-deny@0.19.0
    fi
fi
unused=()
for manifest in Cargo.toml ebpf/probes/Cargo.toml; do
    cargo fetch --locked --quiet --manifest-path $manifest
    cargo-deny --frozen --manifest-path $manifest check --config deny.toml --hide-inclusion-graph \
        "${unused[@]}" licenses sources bans
    # The probes have few dependencies, and share the file.
    unused=(--allow={license-not-encountered,license-exception-not-encountered,unmatched-skip,unnecessary-skip})
done
