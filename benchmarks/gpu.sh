#!/usr/bin/env bash
# On a machine with a GPU, after ./install.sh: the GPU tests, then the speed benchmark beside TRL
# with FlashAttention and Liger. Arguments go to speed.py.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-.venv/bin/python}
if ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    echo "torch sees no GPU. On a CPU, run benchmarks/speed.py." >&2
    exit 2
fi
"$python" -m pytest -m gpu -n 0
# The benchmark says so if it has to go on without either.
"$python" -m pip install --quiet liger-kernel || true
"$python" -m pip install --quiet --no-build-isolation flash-attn || true
"$python" benchmarks/speed.py --steps 5 "$@"
