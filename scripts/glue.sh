#!/usr/bin/env bash
# Runs run_glue.py in the checkout's environment, which it makes if need be.
# See docs/tasks.md, or run this with --help.
set -euo pipefail

if [[ $# -ge 3 && $1 != -* && $2 != -* && $3 != -* ]]; then
  set -- "--data_dir=$1" "--init_checkpoint=$2" "--output_dir=$3" "${@:4}"
elif [[ ${1:-} != --help && ${1:-} != -h ]]; then
  echo "Usage: $0 DATA_DIR MODEL OUT_DIR [flags] [-- flags for run_classifier.py]" >&2
  exit 2
fi

source "$(dirname "$0")/environment.sh"
exec "$PYTHON" "$ROOT/run_glue.py" "$@"
