#!/usr/bin/env bash
# Fine-tunes a model on the GLUE tasks, prints their dev scores, and writes the leaderboard's zip.
# See docs/tasks.md, or run this with --help.
set -euo pipefail

if [[ $# -ge 3 && $1 != -* && $2 != -* && $3 != -* ]]; then
  set -- "--data_dir=$1" "--model=$2" "--out_dir=$3" "${@:4}"
elif [[ ${1:-} != --help && ${1:-} != -h ]]; then
  echo "Usage: $0 DATA_DIR MODEL OUT_DIR [flags] [-- flags for run_classifier.py]" >&2
  exit 2
fi

source "$(dirname "$0")/environment.sh"
export PYTHONPATH="$ROOT${PYTHONPATH:+:$PYTHONPATH}"
exec "$PYTHON" -P -m bertlib.tasks.classification.glue_sweep "--classifier=$ROOT/run_classifier.py" "$@"
