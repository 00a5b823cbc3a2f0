#!/usr/bin/env bash
# Runs the demo on static arm64 binaries, under Debian's qemu-user.
#
#   arm64.sh SANDBOX FOLDER
set -euo pipefail

emulated=$(mktemp -d)
trap 'rm -rf "$emulated"' EXIT
for program in spread-webhook spread-controller kubectl-spread; do
  printf '#!/bin/sh\nexec qemu-aarch64 "%s" "$@"\n' "$(realpath "$2/$program")" >"$emulated/$program"
  chmod +x "$emulated/$program"
done
SANDBOX_BINARIES=$emulated "$1" demo
