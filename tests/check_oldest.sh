#!/usr/bin/env bash
# Run the tests with each dependency at the lowest version that pyproject.toml allows. PyTorch is
# the exception, since its oldest comes with gigabytes of CUDA; set TORCH=torch==2.11.0 to take it.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

sed -nE '/^\[project.scripts\]/q; /^requires-python/d; p' pyproject.toml |
    grep -oE '"[a-z0-9-]+>=[0-9.]+' | tr -d '"' | sed 's/>=/==/' | grep -v '^torch=' > "$work/oldest.txt"
echo "${TORCH:-$(grep '^torch=' constraints.txt)}" >> "$work/oldest.txt"
"${PYTHON:-python3}" -m venv "$work/env"
"$work/env/bin/pip" install --quiet --constraint "$work/oldest.txt" '.[dev]'
"$work/env/bin/pytest" --numprocesses 2 --dist worksteal "$@"
