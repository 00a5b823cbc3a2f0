.PHONY: demo test test-fast test-slow test-nodes test-neighbours test-arm64 test-upgrade sandbox nodes bench packages lint deny generate fixtures build binaries static release

ROOT := $(or $(CARGO_TARGET_DIR),target)
TARGET := $(ROOT)$(addprefix /,$(CARGO_BUILD_TARGET))

# Naming the target keeps the flag off build scripts and macros, which cannot be static.
HOST = $(shell rustc --print host-tuple)
BUILD_STATIC = RUSTFLAGS='-C target-feature=+crt-static -C strip=symbols' cargo build --locked --release --target $(HOST)
STATIC = $(ROOT)/$(HOST)/release

demo: build ## Spread and scale three examples on a real control plane
	$(TARGET)/debug/sandbox demo

sandbox: build ## Run that control plane until Ctrl-C, and print its kubeconfig
	$(TARGET)/debug/sandbox up

# The end-to-end tests mostly wait, so more of them run at once than a small machine has cores.
test: ## Every test but the slow ones
	cargo test --workspace --locked -- --test-threads=6

test-slow: ## The tests that wait out a real timer, restart a control plane or make a large load
	cargo test --workspace --locked --tests -- --ignored --test-threads=4
	SIM_SEEDS=250 cargo test --workspace --locked --test simulation

# The pattern names every test program but those that begin with e2e.
test-fast: ## Every test that needs no cluster, on fewer random cases
	SIM_SEEDS=10 MERGE_CASES=20 PROPTEST_CASES=100 \
		cargo test --workspace --locked --lib --bins --test '[!e]*' -- --test-threads=4

test-nodes: build release ## Install the release on three real nodes; needs root and cgroup v1
	tests/fetch-tools.sh helm 3
	tests/fetch-tools.sh helm 4
	tests/nodes/run.sh $(TARGET)/debug/sandbox nodes

test-neighbours: build release ## Run beside the real Argo CD, HPA and databases, and on Kubernetes 1.32; ARGS names some parts
	tests/neighbours.sh $(TARGET)/debug/sandbox $(ARGS)

test-arm64: build ## Cross-build for arm64, and run the demo on that under an emulator
	CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc $(MAKE) static HOST=aarch64-unknown-linux-gnu
	tests/arm64.sh $(TARGET)/debug/sandbox $(ROOT)/aarch64-unknown-linux-gnu/release

nodes: ## A shell beside those nodes, with nothing installed
	tests/nodes/run.sh bash

test-upgrade: build ## Upgrade the last release and roll it back; ARGS=--capture captures it in tests/released
	release=$$(tests/build-release.sh) && $(TARGET)/debug/sandbox upgrade "$$release" $(ARGS)

bench: ## Measure speed and memory; ARGS=--help lists the options
	cargo build --workspace --locked --release --bin bench --bin kubectl-spread --bin spread-webhook --bin spread-controller
	$(TARGET)/release/bench $(ARGS)

packages: build ## Run the demo on installed binaries and the packaged chart
	tests/packages.sh $(ARGS)

lint:
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings

deny: ## Check the licences and sources of our dependencies
	cargo deny --locked check bans licenses sources

generate: ## Write the chart's CRDs, docs/reference and the fixtures' answers from the code
	GENERATE=1 cargo test --workspace --test chart --test offline --test reasons --test manual -- generate expected_answer
	GENERATE=1 cargo test --workspace --test e2e -- generate_their_page

fixtures: build ## Capture the fixtures from the API server again
	$(TARGET)/debug/sandbox fixtures
	$(MAKE) generate

# With a test among the targets, the dependencies are built as for `make test`, and so only once.
build:
	cargo build --workspace --locked --bins --test cli

binaries: ## Static release binaries in dist/, as the image has them
	$(BUILD_STATIC) -p spread-webhook -p spread-controller
	install -D -t dist $(STATIC)/spread-webhook $(STATIC)/spread-controller

static:
	$(BUILD_STATIC) -p spread-webhook -p spread-controller -p kubectl-spread

release: $(if $(BINARIES),,static) ## What a user downloads, in dist/; BINARIES=FOLDER packs other static binaries
	release/pack.sh $(or $(BINARIES),$(STATIC))
