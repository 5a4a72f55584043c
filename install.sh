#!/usr/bin/env bash
# Installs pulse-train and what its tests need into .venv. Needs Python 3.11 or newer, and no
# compiler. PYTHON names another interpreter.
set -euo pipefail
cd "$(dirname "$0")"

python=${PYTHON:-python3}
torch=2.13.0

if [ ! -x .venv/bin/pip ]; then
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "pulse-train needs Python 3.11 or newer. Name one, as in PYTHON=python3.12 $0" >&2
        exit 2
    fi
    "$python" -m venv .venv
fi
install() { .venv/bin/python -m pip install --quiet "$@"; }

if ! .venv/bin/python -m pip show --quiet torch 2>/dev/null; then
    echo "Installing torch $torch"
    if [ "$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then
        # On Linux the default build brings gigabytes of CUDA libraries.
        install "torch==$torch+cpu" 2>/dev/null ||
            install "torch==$torch" --index-url https://download.pytorch.org/whl/cpu --retries 1 ||
            install "torch==$torch"
    else
        install "torch==$torch"
    fi
fi
echo "Installing pulse-train"
DS_BUILD_OPS=0 install --editable '.[dev]'
