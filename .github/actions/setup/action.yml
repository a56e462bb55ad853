name: Set up
description: Gives an Ubuntu runner what the Makefile expects of a Debian machine

runs:
  using: composite
  steps:
    - name: Install Rust
      shell: bash
      run: |
        # The probes are the same byte for byte only with this release.
        rust=$(sed -n 's/^RUST=//p' ebpf/probes.sh)
        rustup toolchain install "$rust" --profile minimal --component rustfmt,clippy,rust-src --no-self-update
        echo "RUSTUP_TOOLCHAIN=$rust" >>"$GITHUB_ENV"

    - uses: mamba-org/setup-micromamba@v2
      with:
        init-shell: none

    - name: Make room for the build and the guests' disks
      shell: bash
      run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet

    - uses: Swatinem/rust-cache@v2
      with:
        cache-on-failure: true

    - uses: actions/cache@v4
      with:
        path: ~/.cache/holdover
        key: holdover-${{ github.job }}-${{ hashFiles('ebpf/probes.sh', 'scripts/deny.sh', 'vm-e2e/image/build.sh', 'vm-e2e/image/initramfs.sh', 'vm-e2e/src/cluster/binaries.rs', '.github/actions/setup/action.yml') }}
