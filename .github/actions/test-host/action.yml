name: Prepare for the tests
description: Undoes the differences between an Ubuntu runner and Debian that the tests would meet

runs:
  using: composite
  steps:
    - name: Open KVM, user namespaces and the checkout
      shell: bash
      run: |
        [ ! -e /dev/kvm ] || sudo chmod 666 /dev/kvm
        # The cluster runs in a network namespace of its own.
        sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
        # The black-box tests run the built programs as other users.
        chmod o+x "$HOME"

    - name: Install Debian's current keys
      shell: bash
      run: |
        # Ubuntu's package is older than the release that the guest is built from.
        scripts/need.sh debian-archive-keyring
        keyring=/usr/share/keyrings/debian-archive-keyring.gpg
        docker run --rm "debian:$(sed -n 's/^SUITE=//p' vm-e2e/image/build.sh)" cat $keyring >"$RUNNER_TEMP/keyring"
        sudo install -m 644 "$RUNNER_TEMP/keyring" $keyring

    - name: Check for the browser
      shell: bash
      # The runner's image has both. Ubuntu's packages of them only install a snap.
      run: |
        chromium --version
        chromedriver --version
