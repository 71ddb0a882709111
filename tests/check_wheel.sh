#!/usr/bin/env bash
# The wheel must work on its own: in a new environment, away from the checkout, with no extras.
set -euo pipefail
root=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$root/.venv/bin/pip" wheel --quiet --no-deps --wheel-dir "$work" "$root"
cd "$work"
"${PYTHON:-python3}" -m venv env
env/bin/pip install --quiet --constraint "$root/constraints.txt" seqloom-*.whl
SEQLOOM_CACHE=$work/cache env/bin/seqloom demo --out run
test -s run/report.html
