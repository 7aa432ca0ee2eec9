#!/usr/bin/env bash
# The GPU tests, then the race on random weights of Llama-3.1-8B's shape. Nothing is downloaded,
# and kvcomp need not be installed. Arguments go to the race: `--against FOLDER --contexts 4`.
# kvpress takes part if `python -m experiments.race.setup` has installed it before.
# Unlike `make gpu-check`, it has no time limit and stops at a failing test.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
# The sides share the GPU, and with expandable segments each can give back all that it has freed.
export HF_HUB_OFFLINE=1 PYTORCH_CUDA_ALLOC_CONF=${PYTORCH_CUDA_ALLOC_CONF:-expandable_segments:True}

"$python" -c 'import sys, torch; torch.cuda.is_available() or sys.exit("This needs a CUDA GPU.")'

"$python" -m experiments.gpu_check.gpu_tests
"$python" -m experiments.race --suite gpu --rounds 3 "$@"
