#!/usr/bin/env bash
# Runs the tests. Arguments go to pytest.
set -euo pipefail
EXTRAS=dev
source "$(dirname "$0")/environment.sh"
cd "$ROOT"
# Tracing takes and frees memory all the time. With these, glibc keeps it, in large pages.
export MALLOC_TOP_PAD_=268435456 MALLOC_MMAP_THRESHOLD_=33554432
export GLIBC_TUNABLES=${GLIBC_TUNABLES:-glibc.malloc.hugetlb=1}
unset PYTHONDONTWRITEBYTECODE # or each process that a test starts compiles the source again
exec "$PYTHON" -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile \
  --no-loadscope-reorder "$@"
