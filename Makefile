# Whatever needs root runs through sudo; the build never does.
SUDO := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env)
TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
AS_ROOT := $(if $(SUDO),--config 'target."cfg(unix)".runner="$(SUDO)"')
export HOLDOVER_BIN := $(TARGET)/holdover
KERNEL ?= 6.12
DRIVER ?= cgroupfs
MODE ?= guard
CHURN ?= 10000,200
VM := cargo run --locked --quiet --package holdover-vm-e2e --
CLUSTER := $(VM) cluster --kernel $(KERNEL)

.PHONY: build tools dist image manifest demo demo-kubernetes test test-full vm-test vm-shell cluster-test
.PHONY: batch-test install-test cluster-shell sabotage simulate churn fuzz bench bench-host bench-vm bench-kubernetes lint probes

# What is tested and measured is the static binary that is shipped.
build:
	@command -v cc >/dev/null || scripts/need.sh gcc libc6-dev
	deploy/static.sh $(TARGET)/holdover

tools:
	@scripts/need.sh binutils e2fsprogs iproute2 mount openssl procps util-linux

dist:
	@command -v cc >/dev/null || scripts/need.sh gcc libc6-dev
	deploy/dist.sh $(TARGET)/dist $(REVISION)

image:
	deploy/image.sh $(TARGET)/holdover.tar $(IMAGE)

manifest:
	deploy/render.sh >deploy/holdover.new && mv deploy/holdover.new deploy/holdover.yaml

demo: build tools
	@cargo build --locked --quiet --package holdover-tests
	@$(SUDO) $(TARGET)/debug/demo

demo-kubernetes: tools
	@$(CLUSTER) demo

test: build tools
	@command -v chromedriver >/dev/null || scripts/need.sh chromium chromium-driver
	cargo test --locked --workspace --exclude holdover-tests --exclude holdover-fuzz
	cargo test --locked --package holdover-tests $(AS_ROOT)
	$(VM) test --kernel $(KERNEL) --scenarios
	$(CLUSTER) test core_

test-full: test batch-test install-test sabotage simulate churn fuzz
	$(VM) test
	cargo build --locked --release --package holdover
	HOLDOVER_BIN=$(TARGET)/release/holdover cargo test --locked --package holdover-tests $(AS_ROOT)
	$(CLUSTER) --driver cgroupfs test
	$(CLUSTER) --driver systemd test
	$(CLUSTER) --driver systemd --mode manage test

vm-test: build
	$(VM) test --kernel $(KERNEL) $(TESTS)

vm-shell: build
	$(VM) shell --kernel $(KERNEL)

batch-test: tools
	$(VM) batch --kernel $(KERNEL) $(TESTS)

install-test: tools
	scripts/install-test.sh $(SUDO)

cluster-test: tools
	$(CLUSTER) --driver $(DRIVER) --mode $(MODE) test $(TESTS)

cluster-shell: tools
	$(CLUSTER) --driver $(DRIVER) --mode $(MODE) exec

simulate:
	SCHEDULES=$(or $(SCHEDULES),1000000) cargo test --locked --release --package holdover-resource-manager --test simulation -- --nocapture

churn: build tools
	CHURN=$(CHURN) cargo test --locked --package holdover-tests $(AS_ROOT) --test bare_metal -- churn:: --nocapture

fuzz:
	fuzz/run.sh $(or $(FUZZ_SECONDS),60) $(TESTS)

# Takes each protection out of a copy of the source, and checks that its tests then fail.
sabotage: tools
	cargo run --locked --package holdover-tests --bin sabotage -- $(SUDO)

# PARTS= picks among the host's parts.
bench: bench-host bench-vm bench-kubernetes

bench-host: build tools
	@scripts/need.sh psmisc
	@# A failure must unwind, or its agents and cgroups would stay.
	@CARGO_PROFILE_RELEASE_PANIC=unwind cargo build --locked --quiet --release --package holdover-tests
	@CHART=$(TARGET)/handover.svg $(SUDO) $(TARGET)/release/bench $(PARTS)
	@cargo bench --locked --quiet --package holdover-resource-manager --bench placement

bench-vm: build tools
	@$(VM) bench --kernel $(KERNEL) devices cost
	@$(VM) batch --kernel $(KERNEL) -- --ignored --nocapture

bench-kubernetes: tools
	@$(CLUSTER) bench

# Each takes in the whole workspace: a part alone has other features, and its dependencies would be built again.
lint:
	@scripts/need.sh shellcheck
	cargo fmt --all --check
	cargo check --locked --workspace --all-targets
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --locked --workspace --lib --test batch --test guest --test kubernetes -- -D warnings
	cargo clippy --locked --workspace --all-targets --features holdover-fuzz/targets -- -D warnings
	shellcheck --external-sources .ci/run $$(git ls-files '*.sh')
	ebpf/probes.sh check
	scripts/deny.sh

probes:
	ebpf/probes.sh build
