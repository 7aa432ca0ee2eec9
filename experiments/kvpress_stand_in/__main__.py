"""`python -m experiments.kvpress_stand_in`: do three presses keep what they keep under kvpress?

It prints a line for each press and ratio, and fails if a token differs or a logit is off.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from experiments.kvpress_stand_in.side import PRESSES, RATIOS
from experiments.race.installs import ROOT
from experiments.race.setup import PEER_FOLDER, SMOLLM, context_of, peer_python

_QUESTION_TOKENS = 8
# The two sides have different versions of transformers, and different attention kernels.
_LOGIT_TOLERANCE = 1e-3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["smollm", "llama", "qwen3"], default="smollm",
                        help="SmolLM2-135M-Instruct, or a tiny random model")  # fmt: skip
    parser.add_argument("--tokens", type=int, default=1000, help="in the context")
    parser.add_argument("--peer", type=Path, default=PEER_FOLDER, help="kvpress's environment")
    options = parser.parse_args()
    pythons = {"kvpress": peer_python(options.peer, install=True), "kvcomp": sys.executable}
    with tempfile.TemporaryDirectory() as folder:
        model = _prepare(options.model, options.tokens, Path(folder))
        for side, python in pythons.items():
            command = [str(python), "-m", "experiments.kvpress_stand_in.side", side, model, folder]
            subprocess.run(command, cwd=ROOT, check=True)
        theirs, ours = (load_file(Path(folder, f"{side}.safetensors")) for side in pythons)
        return 0 if _agree(theirs, ours) else 1


def _prepare(name: str, tokens: int, folder: Path) -> str:
    """Write the ids that both sides read, and give the model's name or folder."""
    torch.manual_seed(0)
    count = tokens + _QUESTION_TOKENS
    if name == "smollm":
        model, tokenizer = SMOLLM, transformers.AutoTokenizer.from_pretrained(SMOLLM)
        ids = torch.tensor(tokenizer.encode(context_of(tokenizer, 2 * count))[:count])
    else:
        config = transformers.AutoConfig.for_model(
            name, vocab_size=256, hidden_size=64, intermediate_size=64, num_hidden_layers=3,
            num_attention_heads=4, num_key_value_heads=2, head_dim=16, initializer_range=0.2,
        )  # fmt: skip
        model, ids = str(folder / "model"), torch.randint(256, (count,))
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(model)
    parts = {"context": ids[None, :tokens].clone(), "question": ids[None, tokens:].clone()}
    save_file(parts, folder / "ids.safetensors")
    return model


def _agree(theirs: dict[str, torch.Tensor], ours: dict[str, torch.Tensor]) -> bool:
    agree = True
    for case in (f"{press} {ratio}" for press in PRESSES for ratio in RATIOS):
        kept = theirs[f"{case} kept"]
        differing = int((kept != ours[f"{case} kept"]).sum())
        error = float((theirs[f"{case} logits"] - ours[f"{case} logits"]).abs().max())
        print(
            f"{case}: kvpress keeps {int(kept.sum()):,} of {kept.numel():,} entries, {differing} "
            f"differ here, and the question's logits differ by at most {error:.1e}."
        )
        agree &= differing == 0 and error <= _LOGIT_TOLERANCE
    return agree


if __name__ == "__main__":
    sys.exit(main())
