# Whatever needs root runs through sudo; the build never does.
SUDO := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env)
TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
AS_ROOT := $(if $(SUDO),--config 'target."cfg(unix)".runner="$(SUDO)"')
KERNEL ?= 6.12
DRIVER ?= cgroupfs
MODE ?= guard
RUNTIME ?= containerd-1.7
SHARD ?= 1/1
CHURN ?= 10000,200
KILLS ?= 200
UPGRADES ?= 10
# One package alone has other features, and its dependencies would be compiled again.
ALL := --locked --workspace
VM := $(TARGET)/debug/vm-e2e
CLUSTER := $(VM) cluster --kernel $(KERNEL) --runtime $(RUNTIME)

# Tests run the debug binary. With SHIPPED=1 they run the static, optimised one, as benchmarks always do.
STATIC := HOLDOVER_BIN=$(TARGET)/holdover HOLDOVER_STATIC_BIN=$(TARGET)/holdover
TESTED := $(if $(SHIPPED),$(STATIC))
# A benchmark that fails must unwind, to show its agents' logs and remove their cgroups.
UNWIND := CARGO_PROFILE_RELEASE_PANIC=unwind

.PHONY: build programs dist image manifest demo demo-kubernetes check clippy unit-test host-test browser-test test
.PHONY: test-full vm-test vm-shell harness-test cluster-test batch-test install-test cluster-shell sabotage simulate
.PHONY: policy-test churn cluster-churn fuzz bench bench-host bench-vm bench-kubernetes lint probes probes-test

build:
	@command -v cc >/dev/null || scripts/need.sh gcc libc6-dev
	deploy/static.sh $(TARGET)/holdover

programs: $(if $(SHIPPED),build)
	@scripts/need.sh gcc libc6-dev binutils e2fsprogs iproute2 mount openssl procps util-linux
	cargo build $(ALL) --bins --test bare_metal

dist:
	@command -v cc >/dev/null || scripts/need.sh gcc libc6-dev
	deploy/dist.sh $(TARGET)/dist $(REVISION)

image:
	deploy/image.sh $(TARGET)/holdover.tar $(IMAGE)

manifest:
	deploy/render.sh >deploy/holdover.new && mv deploy/holdover.new deploy/holdover.yaml

demo: programs
	@$(TESTED) $(SUDO) $(TARGET)/debug/demo

demo-kubernetes: programs
	@$(TESTED) $(CLUSTER) demo

check: clippy unit-test

# The second run adds the suites that `cargo test` leaves out. It finds the rest analysed.
clippy:
	cargo fmt --all --check
	cargo clippy $(ALL) --features holdover-fuzz/targets --all-targets -- -D warnings
	cargo clippy $(ALL) --features holdover-fuzz/targets --test '*' -- -D warnings

lint: clippy
	@scripts/need.sh shellcheck
	shellcheck --external-sources .ci/run $$(git ls-files '*.sh')
	ebpf/probes.sh lint
	scripts/deny.sh

unit-test:
	cargo test $(ALL) --lib --test ledger --test simulation --test manual --test layers -- $(TESTS)
	cargo test $(ALL) --doc -- $(TESTS)

policy-test:
	cargo test --locked --package holdover-resource-manager --tests --no-fail-fast -- $(TESTS)

host-test: programs
	$(TESTED) cargo test $(ALL) $(AS_ROOT) --test bare_metal -- $(TESTS)

browser-test: programs
	@command -v chromedriver >/dev/null || scripts/need.sh chromium chromium-driver
	$(TESTED) cargo test $(ALL) $(AS_ROOT) --test browser

test: unit-test host-test browser-test
	$(TESTED) $(VM) test --kernel $(KERNEL) --scenarios
	$(TESTED) $(CLUSTER) test core_

test-full:
	scripts/test-full.sh $(PARTS)

vm-test: programs
	$(TESTED) $(VM) test --kernel $(KERNEL) $(TESTS)

vm-shell: programs
	$(TESTED) $(VM) shell --kernel $(KERNEL)

harness-test:
	cargo test $(ALL) --test harness

batch-test: programs
	$(TESTED) $(VM) batch --kernel $(KERNEL) $(TESTS)

install-test: programs
	scripts/install-test.sh $(SUDO)

cluster-test: programs
	$(TESTED) $(CLUSTER) --driver $(DRIVER) --mode $(MODE) test --shard $(SHARD) $(TESTS)

cluster-shell: programs
	$(TESTED) $(CLUSTER) --driver $(DRIVER) --mode $(MODE) exec

simulate:
	SCHEDULES=$(or $(SCHEDULES),1000000) cargo test --locked --release --package holdover-resource-manager --test simulation -- --nocapture

churn: programs
	CHURN=$(CHURN) DETACHED=1000 $(TESTED) cargo test $(ALL) $(AS_ROOT) --test bare_metal -- churn:: detached_waiters --test-threads 1 --nocapture

cluster-churn: programs
	CLUSTER_CHURN=$(KILLS),$(UPGRADES) $(TESTED) $(CLUSTER) --driver $(DRIVER) --mode $(MODE) test churn::

fuzz:
	fuzz/run.sh $(or $(FUZZ_SECONDS),60) $(TESTS)

# Takes each protection out of a copy of the source, and checks that its tests then fail.
sabotage: programs
	SHARD=$(SHARD) $(TARGET)/debug/sabotage

# PARTS= picks among the host's parts.
bench: bench-host bench-vm bench-kubernetes

bench-host: build programs
	@scripts/need.sh psmisc task-spooler
	@$(UNWIND) cargo build --locked --quiet --release --package holdover-tests
	@CHART=$(TARGET)/handover.svg $(STATIC) $(SUDO) $(TARGET)/release/bench $(PARTS)
	@cargo bench --locked --quiet --package holdover-resource-manager --bench placement

bench-vm: build programs
	@$(UNWIND) $(STATIC) $(VM) bench --kernel $(KERNEL) devices exclusive
	@$(UNWIND) $(STATIC) $(VM) bench --kernel $(KERNEL) --count-instructions cost
	@$(STATIC) $(VM) batch --kernel $(KERNEL) -- --ignored --nocapture

bench-kubernetes: build programs
	@$(STATIC) $(CLUSTER) bench
	@$(STATIC) $(CLUSTER) fleet

probes:
	ebpf/probes.sh build

probes-test:
	ebpf/probes.sh check
