# Each target installs what it lacks, and says so.

# Ordinary users' PATH lacks the network tools.
export PATH := $(PATH):/usr/sbin:/sbin:$(shell scripts/require --tools-path)
TARGET := $(or $(CARGO_TARGET_DIR),target)
CARGO_FLAGS := --workspace --locked

.PHONY: run test test-labs soak bench lint dist machine-image docs build build-tests release

## Start a dev stack, and send requests through the quickstart's balancer.
run: build
	@scripts/quickstart $(TARGET)/debug/fairlead

## All tests that need neither a lab nor Docker. TEST=NAME picks some.
test: build-tests
	@scripts/require test
	scripts/with-root cargo test $(CARGO_FLAGS) --no-fail-fast -- $(TEST)

## The tests against OpenStack, Kubernetes and Docker. They need root.
test-labs: build-tests
	@scripts/require test labs
	cargo test $(CARGO_FLAGS) --test e2e -- --ignored --test-threads 2 $(TEST)

## Random writes and faults, for 30 minutes or SOAK_SECONDS. SOAK_SEED=N makes other choices.
soak: build-tests
	@scripts/require test
	SOAK_SECONDS=$(or $(SOAK_SECONDS),1800) scripts/with-root cargo test $(CARGO_FLAGS) --test e2e -- --nocapture soak::

## Benchmarks, with their targets. BENCH=NAME picks one.
bench: release
	@scripts/require run test bench
	$(TARGET)/release/fairlead-bench $(BENCH)

lint:
	@scripts/require build lint
	scripts/lint

## A release archive, in dist/.
dist: release
	scripts/dist $(TARGET)/release dist

## The image of balancer machines on OpenStack, in dist/. It needs root.
machine-image: release
	deploy/machine-image/build $(TARGET)/release/fairlead-agent dist/fairlead-agent.qcow2

## Write the generated files again: the reference pages and the chart's CRDs.
docs:
	UPDATE_DOCS=1 $(MAKE) test TEST=is_generated

build:
	@scripts/require build run
	cargo build $(CARGO_FLAGS) --bins

build-tests:
	@scripts/require build run
	cargo build $(CARGO_FLAGS) --bins --tests

release:
	@scripts/require build
	cargo build $(CARGO_FLAGS) --bins --release
