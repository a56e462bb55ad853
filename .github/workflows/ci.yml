name: CI

on:
  push:
  pull_request:
  schedule:
    - cron: "17 3 * * 0"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.ref != 'refs/heads/main' }}

defaults:
  run:
    shell: bash

env:
  CARGO_TERM_COLOR: always

jobs:
  test:
    if: github.event_name == 'push' || github.event_name == 'pull_request'
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - uses: ./.github/actions/test-host
      - run: .ci/run
      - if: failure() || cancelled()
        uses: actions/upload-artifact@v4
        with:
          name: vm-e2e
          path: target/vm-e2e
          if-no-files-found: ignore
          retention-days: 14

  dist:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - run: make dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: target/dist
          if-no-files-found: error
          retention-days: 30

  test-full:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - uses: ./.github/actions/test-host
      # Ubuntu 24.04 lacks the LLVM that probes.sh would install. With a linker in its cache, it installs none.
      - name: Install LLVM and bpf-linker
        run: |
          cache=$HOME/.cache/holdover
          llvm=$(sed -n 's/^LLVM=//p' ebpf/probes.sh)
          linker=$(sed -n 's/^LINKER=//p' ebpf/probes.sh)
          if [ ! -x "$cache/bpf-linker/bin/bpf-linker" ]; then
              micromamba create --yes --quiet --channel conda-forge --prefix "$cache/llvm" "llvmdev=$llvm"
              LLVM_PREFIX=$cache/llvm cargo install bpf-linker --version "$linker" --locked \
                  --no-default-features --features "llvm-$llvm" --root "$cache/bpf-linker"
              ln -s "$cache/llvm/bin/llvm-objcopy" "$cache/bpf-linker/bin/"
          fi
      - name: Forget the cached kernels, to test this week's
        run: rm -rf ~/.cache/holdover/vm
      - run: make test-full
      - if: failure() || cancelled()
        uses: actions/upload-artifact@v4
        with:
          name: vm-e2e-full
          path: |
            target/vm-e2e
            target/fuzz/*.log
            target/fuzz/*-crash-*
            target/fuzz/*-timeout-*
            target/fuzz/*-oom-*
          if-no-files-found: ignore
          retention-days: 14
