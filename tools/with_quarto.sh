#!/usr/bin/env bash
# Runs a command with Quarto available. Left to itself, nbdev would try to download an installer.
set -euo pipefail
if command -v quarto >/dev/null; then
  exec "$@"
fi
if ! command -v micromamba >/dev/null; then
  echo "The docs need Quarto. Install it from https://quarto.org/docs/get-started/, or install micromamba," >&2
  echo "and this command will fetch it from conda-forge." >&2
  exit 1
fi
prefix="$PWD/.quarto-env"
[ -x "$prefix/bin/quarto" ] || micromamba create -y -q -p "$prefix" -c conda-forge quarto
exec micromamba run -p "$prefix" "$@"
