#!/usr/bin/env bash
# Builds the last release from git, once, and prints the folder that has its `chart` and `bin`.
set -euo pipefail
cd "$(dirname "$0")/.."

commit=62fab82
folder=$(realpath -m "${CARGO_TARGET_DIR:-target}/released/$commit")
if [ ! -x "$folder/bin/spread-webhook" ]; then
  git cat-file -e "$commit" 2>/dev/null ||
    { echo "This clone lacks the release $commit; run git fetch --unshallow" >&2; exit 1; }
  mkdir -p "$folder/source"
  git archive "$commit" | tar -x -C "$folder/source"
  cargo build --locked --manifest-path "$folder/source/Cargo.toml" --target-dir "$folder/target" \
    -p spread-webhook -p spread-controller -p kubectl-spread
  ln -sfn source/charts/workload-spread "$folder/chart"
  ln -sfn "target/${CARGO_BUILD_TARGET:-}/debug" "$folder/bin"
fi
echo "$folder"
