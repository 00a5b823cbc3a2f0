#!/usr/bin/env bash
# Runs the demo on static arm64 binaries, under Debian's qemu-user.
#
#   arm64.sh SANDBOX FOLDER
set -euo pipefail

qemu=$(command -v qemu-aarch64) || { echo "qemu-aarch64 is missing: install qemu-user" >&2; exit 1; }
emulated=$(mktemp -d)
trap 'rm -rf "$emulated"' EXIT
for program in spread-webhook spread-controller kubectl-spread; do
  printf '#!/bin/sh\nexec "%s" "%s" "$@"\n' "$qemu" "$(realpath "$2/$program")" >"$emulated/$program"
  chmod +x "$emulated/$program"
done
SANDBOX_BINARIES=$emulated "$1" demo
