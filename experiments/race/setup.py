"""The peer's environment, the model folder and the text that all sides share.

`python -m experiments.race.setup` installs kvpress, which needs the network.
"""

import random
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, models, pre_tokenizers

from experiments.race.installs import ROOT

PEER = "kvpress==0.5.5"
PEER_FOLDER = ROOT / ".venv" / "peer"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500_000.0},
}
_TINY = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
}
_THIN = {  # an 8B model's layers and heads, with next to no arithmetic
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 8,
}
_SHAPES: dict[str, dict[str, Any]] = {"llama_8b": LLAMA_8B, "thin": _THIN, "tiny": _TINY}
_CHAT = "{% for m in messages %}{{ m.role }} {{ m.content }} end {% endfor %}assistant"
_WORDS = """the a of and to in by from over near every old new small long quiet early late
harbour road market garden school river mill weather boat field house friend letter morning winter
walked carried opened watched found built crossed remembered""".split()  # noqa: SIM905


def peer_python(folder: Path, install: bool) -> Path | None:
    """kvpress needs an older transformers, so it gets an environment of its own, on our torch."""
    python = folder / "bin" / "python"
    if not (folder / "ready").exists() and install:
        torch_version = f"torch=={torch.__version__.split('+')[0]}"
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for packages in ([torch_version], [torch_version, PEER, "psutil"]):
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        (folder / "ready").touch()
    return python if (folder / "ready").exists() else None


def model_folder(name: str, folder: Path) -> Path:
    """The model, with an end token that it never writes, so that all answers are as long."""
    folder.mkdir()
    if name == "smollm":
        source = Path(
            snapshot_download(SMOLLM, allow_patterns=["*.json", "*.safetensors", "*.txt"])
        )
        for file in source.iterdir():
            if file.is_file() and file.name != "generation_config.json":
                (folder / file.name).symlink_to(file.resolve())
    else:
        transformers.LlamaConfig(**_SHAPES[name]).save_pretrained(folder)
        _word_tokenizer().save_pretrained(folder)
    never = transformers.AutoConfig.from_pretrained(folder).vocab_size
    transformers.GenerationConfig(eos_token_id=never, pad_token_id=0).save_pretrained(folder)
    return folder


def _word_tokenizer() -> Any:
    """For random weights, with no download: one token per word."""
    numbers = {word: number for number, word in enumerate(["unknown", *_WORDS])}
    words = Tokenizer(models.WordLevel(numbers, "unknown"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, chat_template=_CHAT, model_max_length=2**20
    )


def context_of(tokenizer: Any, tokens: int, seed: int = 0) -> str:
    """Text that, after the chat template's opening, comes to exactly `tokens` tokens."""
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "@@"}], tokenize=False)
    opening = len(tokenizer.encode(chat.split("@@")[0], add_special_tokens=False))
    text = " ".join(random.Random(seed).choices(_WORDS, k=tokens))
    return tokenizer.decode(
        tokenizer.encode(text, add_special_tokens=False, verbose=False)[: tokens - opening]
    )


if __name__ == "__main__":
    print(f"{PEER} runs with {peer_python(PEER_FOLDER, install=True)}")
