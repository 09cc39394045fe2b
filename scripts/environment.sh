# Sourced by the other scripts. Sets ROOT (the checkout) and PYTHON, and makes .venv if needed.
# Set PYTHON yourself to use an environment that already has the dependencies.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

if [ -z "${PYTHON:-}" ]; then
  PYTHON="$ROOT/.venv/bin/python"
  if [ ! -x "$PYTHON" ]; then
    echo "Making $ROOT/.venv" >&2
    python3 -m venv "$ROOT/.venv"
  fi
  # The stamp is written last, so an interrupted install is taken up again.
  stamp="$ROOT/.venv/.installed${EXTRAS:+-$EXTRAS}"
  if ! cmp -s "$ROOT/setup.cfg" "$stamp"; then
    echo "Installing the dependencies, which takes a few minutes." >&2
    "$PYTHON" -m pip install --quiet --editable "$ROOT${EXTRAS:+[$EXTRAS]}" >&2
    cp "$ROOT/setup.cfg" "$stamp"
  fi
fi
export PYTHON

# Runs one of the project's scripts, and shows the command first.
show_and_run() {
  local script=$1
  shift
  { printf '\n$ python %s' "$script"; printf ' %q' "$@"; printf '\n'; } >&2
  "$PYTHON" "$ROOT/$script" "$@"
}
