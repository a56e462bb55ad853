#!/usr/bin/env bash
# Runs fuzz targets, all unless some are named, for $1 seconds each. It needs no nightly compiler.
set -euo pipefail
cd "$(dirname "$0")/.."
seconds=$1
shift
[ $# -gt 0 ] || mapfile -t all < <(ls fuzz/seeds)
out=${CARGO_TARGET_DIR:-target}/fuzz
host=$(rustc --print host-tuple)

scripts/need.sh g++
flags="--cfg fuzzing -Cpasses=sancov-module -Cdebug-assertions"
for option in level=4 inline-8bit-counters pc-table trace-compares; do
    flags+=" -Cllvm-args=-sanitizer-coverage-$option"
done
# With a target named, build scripts are spared the flags.
RUSTFLAGS=$flags CARGO_PROFILE_RELEASE_LTO=off CARGO_PROFILE_RELEASE_OPT_LEVEL=1 CARGO_PROFILE_RELEASE_STRIP=false \
    cargo build --locked --release --target "$host" --target-dir "$out" --package holdover-fuzz --features libfuzzer

for name in "$@" "${all[@]}"; do
    mkdir -p "$out/corpus/$name"
    if ! "$out/$host/release/$name" -max_total_time="$seconds" -timeout=10 -max_len=16384 \
        -artifact_prefix="$out/$name-" "$out/corpus/$name" "fuzz/seeds/$name" 2>"$out/$name.log"; then
        grep -v '^#' "$out/$name.log" | tail -n 40
        echo "$name failed; once that is fixed, add the input to fuzz/seeds/$name" >&2
        exit 1
    fi
    echo "$name: $(grep DONE "$out/$name.log")"
done
