#!/usr/bin/env bash
# Tests and times pulse-train on one GPU, with no download and within 8 minutes, and writes
# FOLDER/report.md. See docs/status.md.
#
#     benchmarks/gpu.sh [FOLDER] [--dry-run] [--minutes N]
#
# PYTHON names the interpreter that has torch. The default is that of .venv, or else python3.
set -euo pipefail
root=$(dirname "$0")/..

python=python3
if [ -x "$root/.venv/bin/python" ]; then python=$root/.venv/bin/python; fi
exec "${PYTHON:-$python}" "$root/benchmarks/gpu_run.py" "$@"
