#!/usr/bin/env bash
# Builds the probes. Only changing them needs this; `cargo build` uses the committed object.
#
#   probes.sh build    rebuild probes/probes.o
#   probes.sh lint     fail if rustfmt or clippy objects, or the source has changed since the last build
#   probes.sh check    build it again, and fail unless that gives probes/probes.o
#
# What is missing of the toolchain is installed into $HOLDOVER_CACHE, and LLVM through apt.
set -euo pipefail

# The object is the same byte for byte only with the same tools.
RUST=1.95.0
LLVM=22
LINKER=0.13.0

probes=$(dirname "$(realpath "$0")")/probes
cache=${HOLDOVER_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/holdover}

fail() {
    echo "probes.sh: $*" >&2
    exit 1
}

find_rust() {
    if [[ $(rustc --version) != "rustc $RUST "* ]]; then
        export RUSTUP_TOOLCHAIN=$RUST
        rustc --version >/dev/null 2>&1 ||
            rustup toolchain install $RUST --profile minimal -c rust-src -c clippy -c rustfmt ||
            fail "the probes build with Rust $RUST; install it"
    fi
    library=$(rustc --print sysroot)/lib/rustlib/src/rust/library
    [ ! -d "$library" ] || return 0
    if ! command -v micromamba >/dev/null; then
        rustup component add rust-src || fail "install the rust-src component, or micromamba"
        return
    fi
    library=$cache/rust-src-$RUST/lib/rustlib/src/rust/library
    [ -d "$library" ] || micromamba create -yq -p "$cache/rust-src-$RUST" -c conda-forge rust-src=$RUST
    # Cargo's only way to take the standard library's source from outside the sysroot.
    export __CARGO_TESTS_ONLY_SRC_ROOT=$library
}

find_linker() {
    PATH=$cache/bpf-linker/bin:/usr/lib/llvm-$LLVM/bin:$PATH
    [[ $(bpf-linker --version 2>/dev/null) != "bpf-linker $LINKER"* ]] || return 0
    "$probes/../../scripts/need.sh" llvm-$LLVM-dev libpolly-$LLVM-dev
    cargo install bpf-linker --version $LINKER --locked --no-default-features \
        --features llvm-$LLVM --root "$cache/bpf-linker"
}

bpf_cargo() {
    # No path of the building machine may reach the object, or it would differ between machines.
    local flags=(-Clink-arg=--btf '--cfg=bpf_target_arch="x86_64"' "--remap-path-prefix=$library=library")
    local registry
    for registry in "${CARGO_HOME:-$HOME/.cargo}"/registry/src/*; do
        flags+=("--remap-path-prefix=$registry=crates")
    done
    flags+=("--remap-path-prefix=$probes=probes")
    CARGO_ENCODED_RUSTFLAGS=$(IFS=$'\x1f' && echo "${flags[*]}") RUSTC_BOOTSTRAP=1 \
        cargo "$1" --quiet --locked --release --target bpfel-unknown-none -Zbuild-std=core \
        --target-dir target "${@:2}"
}

# Leaves the object in target/probes.o.
compile() {
    cargo fetch --quiet --locked
    bpf_cargo build
    llvm-objcopy --strip-debug target/bpfel-unknown-none/release/probes target/probes.o
    chmod 644 target/probes.o
}

checksums() { sha256sum Cargo.toml Cargo.lock src/*.rs probes.o; }

stale="ebpf/probes/probes.o is stale; run 'make probes' and commit it"
[[ ${1:-} =~ ^(build|lint|check)$ ]] || fail "usage: probes.sh build | lint | check"
cd "$probes"
find_rust
if [ "$1" = lint ]; then
    cargo fmt --check
    cargo fetch --quiet --locked
    bpf_cargo clippy -- -D warnings
    LC_ALL=C checksums | cmp -s - SHA256SUMS || fail "$stale"
    exit
fi
find_linker
compile
if [ "$1" = build ]; then
    cp target/probes.o probes.o
    LC_ALL=C checksums >SHA256SUMS
else
    cmp -s target/probes.o probes.o || fail "$stale"
fi
