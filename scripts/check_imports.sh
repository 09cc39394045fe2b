#!/usr/bin/env bash
# Checks the order of imports that setup.cfg gives. import-linter reads only packages, so it is
# shown a copy of the source in which each top-level file is one.
set -euo pipefail
EXTRAS=dev
source "$(dirname "$0")/environment.sh"
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -r "$ROOT/bertlib" "$ROOT/setup.cfg" "$copy"
for file in "$ROOT"/*.py; do
  mkdir "$copy/$(basename "$file" .py)"
  cp "$file" "$copy/$(basename "$file" .py)/__init__.py"
done
cd "$copy"
"$(dirname "$PYTHON")/lint-imports" --no-cache
