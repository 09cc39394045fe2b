#!/usr/bin/env bash
# Runs the tests. Arguments go to pytest.
set -euo pipefail
EXTRAS=dev
source "$(dirname "$0")/environment.sh"
cd "$ROOT"
exec "$PYTHON" -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile \
  --no-loadscope-reorder "$@"
