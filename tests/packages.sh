#!/usr/bin/env bash
# Installs the last commit outside the checkout, from git and from packaged crates, and runs the
# demo on each with the packaged chart. Arguments go to `cargo install`; --debug saves time.
set -euo pipefail

repository=$(realpath "$(dirname "$0")/..")
sandbox=$(realpath "${CARGO_TARGET_DIR:-$repository/target}/${CARGO_BUILD_TARGET:-}/debug/sandbox")
helm=$("$repository/tests/fetch-tools.sh")/helm
crates=(spread-webhook spread-controller kubectl-spread)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export CARGO_TARGET_DIR=$work/target

git clone --quiet "$repository" clone
"$helm" package clone/charts/workload-spread
cargo install --locked --root from-git --git "file://$work/clone" "${crates[@]}" "$@"

cargo package --locked --manifest-path clone/Cargo.toml --workspace --exclude spread-tests --no-verify
for crate in target/package/*.crate; do tar -xzf "$crate"; done
rm -rf clone
# The libraries are not published, so their packages stand in for the registry's.
core=$(echo "$work"/spread-core-*)
shared=$(echo "$work"/spread-shared-*)
for crate in "${crates[@]}"; do
  cargo install --root from-packages --path "$crate"-*/ \
    --config "patch.crates-io.spread-core.path='$core'" \
    --config "patch.crates-io.spread-shared.path='$shared'" "$@"
done

for root in from-git from-packages; do
  echo "The demo, with the binaries $root"
  SANDBOX_BINARIES=$work/$root/bin SANDBOX_CHART=$(echo "$work"/*.tgz) "$sandbox" demo
done
