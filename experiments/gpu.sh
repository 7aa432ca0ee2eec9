#!/usr/bin/env bash
# The GPU tests, then the race on random weights of Llama-3.1-8B's shape. Nothing is downloaded.
# kvpress takes part if `python -m experiments.race` has installed it before.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export HF_HUB_OFFLINE=1 PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"

"$python" -c 'import sys, torch; torch.cuda.is_available() or sys.exit("This needs a CUDA GPU.")'
"$python" -m pytest -q -m gpu tests/attention tests/compat
"$python" -m experiments.race --suite gpu --rounds 1
