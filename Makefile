.PHONY: demo test test-fast test-upgrade sandbox bench packages lint deny generate fixtures build binaries

TARGET := $(or $(CARGO_TARGET_DIR),target)

demo: build ## Spread and scale two examples on a real control plane
	$(TARGET)/debug/sandbox demo

sandbox: build ## Run that control plane until Ctrl-C, and print its kubeconfig
	$(TARGET)/debug/sandbox up

# The end-to-end tests mostly wait, so more of them run at once than a small machine has cores.
test: ## Every test
	cargo test --workspace --locked -- --test-threads=4

# The pattern names every test program but those that begin with e2e.
test-fast: ## Every test that needs no cluster, on fewer random cases
	SIM_SEEDS=25 MERGE_CASES=20 PROPTEST_CASES=100 \
		cargo test --workspace --locked --lib --bins --test '[!e]*' -- --test-threads=4

test-upgrade: build ## Upgrade the last release and roll it back; ARGS=--capture renews tests/released
	release=$$(tests/build-release.sh) && $(TARGET)/debug/sandbox upgrade "$$release" $(ARGS)

bench: ## Measure speed and memory; ARGS=--help lists the options
	cargo build --workspace --locked --release --bin bench --bin spread-webhook --bin spread-controller
	$(TARGET)/release/bench $(ARGS)

packages: build ## Run the demo on installed binaries and the packaged chart
	tests/packages.sh $(ARGS)

lint:
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings

deny: ## Check the licences and sources of our dependencies
	cargo deny --locked check bans licenses sources

generate: ## Write the chart's CRD and the fixtures' answers from the code
	GENERATE=1 cargo test --workspace --test chart --test offline -- generate expected_answer

fixtures: build ## Capture the fixtures from the API server again
	$(TARGET)/debug/sandbox fixtures
	$(MAKE) generate

build:
	cargo build --workspace --locked

# Naming the target keeps the flag off build scripts and macros, which cannot be static.
HOST = $(shell rustc --print host-tuple)
binaries: ## Static release binaries in dist/, as the image has them
	RUSTFLAGS='-C target-feature=+crt-static -C strip=symbols' \
		cargo build --locked --release --target $(HOST) -p spread-webhook -p spread-controller
	install -D -t dist $(TARGET)/$(HOST)/release/spread-webhook $(TARGET)/$(HOST)/release/spread-controller
