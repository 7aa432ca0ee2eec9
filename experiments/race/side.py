"""What a side works with: its model, its pipeline, its presses and a count of its tokens."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from experiments.race.job import Entry, Job
from experiments.race.workloads import QUESTION, RKV

_TASK = "kv-press-text-generation"
_NAMES = "Knorm", "KeyDiff", "SnapKV", "KVzip", "Condense", "RKV", "H2O", "Quest"
_CLASSES = {name.lower(): name for name in _NAMES}


class Side:
    def __init__(self, entry: Entry, layers: int | None = None) -> None:
        self.name, self.entry = entry.side, entry
        self.model = _load_model(entry, layers)
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(entry.model)
        first_text = "A first call sets things up."
        if self.name == "stock":
            self.model.generate(self.prompt_ids(first_text, QUESTION)[None], max_new_tokens=2)
        else:
            library = "kvpress" if self.name == "kvpress" else "presses"
            self._presses = importlib.import_module(library)  # which registers the task
            self.pipe: Any = transformers.pipeline(  # type: ignore[call-overload]
                _TASK, model=self.model, tokenizer=self.tokenizer, device=entry.device
            )
            self.pipe(first_text, question=QUESTION, max_new_tokens=2)

    def press(self, name: str, **options: Any) -> Any:
        if name == "ada_snapkv":
            return self._presses.AdaKVPress(self.press("snapkv", **options))
        return getattr(self._presses, f"{_CLASSES[name]}Press")(**options)

    def press_of(self, job: Job) -> Any:
        """For a workload that has one press, of one size."""
        ratio = {"compression_ratio": job.ratios[0]} if job.ratios else {}
        return self.press(job.presses[0], **ratio, **job.press_options)

    def like_rkv(self, context_tokens: int) -> Any:
        """kvpress has no R-KV. This keeps as many tokens, at the same moments, and by SnapKV's
        score, which is R-KV's without its costlier half, the redundancy of keys.
        """
        rkv, presses = RKV, self._presses
        window = {name: rkv[name] for name in ("window_size", "kernel_size")}
        ratio = max(0, 1 - (rkv["budget"] + 0.5) / context_tokens)  # it rounds the count down
        return presses.PrefillDecodingPress(
            presses.SnapKVPress(compression_ratio=ratio, **window),
            presses.DecodingPress(
                presses.SnapKVPress(**window),
                compression_interval=rkv["compression_interval"],
                target_size=rkv["budget"],
            ),
        )

    def prompt_ids(self, context: str, question: str = "") -> torch.Tensor:  # [tokens]
        """What the pipelines feed, for the stock model."""
        message = [{"role": "user", "content": context + question}]
        text = self.tokenizer.apply_chat_template(
            message, add_generation_prompt=True, tokenize=False
        )
        ids = self.tokenizer.encode(text, add_special_tokens=False)
        return torch.tensor(ids, device=self.model.device)


def _load_model(entry: Entry, layers: int | None) -> Any:
    loader: Any = transformers.AutoModelForCausalLM
    dtype = getattr(torch, entry.dtype)
    if not entry.random_weights:
        return loader.from_pretrained(entry.model, dtype=dtype).to(entry.device)
    config = transformers.AutoConfig.from_pretrained(entry.model)
    config.num_hidden_layers = layers or config.num_hidden_layers
    with torch.device(entry.device):
        model = loader.from_config(config, dtype=dtype)
    model.generation_config = transformers.GenerationConfig.from_pretrained(entry.model)
    return model.eval()


class Tally:
    """Counts what a model reads and writes in a `with` block, to check that sides work alike.

    The counts come from shapes alone, so they never wait for the device, and they do not depend on
    whether rows are padded, batched or packed into one. A replayed CUDA graph calls no hook, so
    our sides' steps are counted from their answers wherever a GPU may run them.
    """

    def __init__(self, side: Side) -> None:
        self._side, self._model = side.name, side.model
        self.fed: list[tuple[int, int]] = []  # the rows and tokens of each forward call
        self.logits_rows = 0
        self.before_call: Callable[[int], None] = lambda tokens: None

    def __enter__(self) -> "Tally":
        # Not a pre-hook on the head: kvcomp would no longer treat it as a plain linear layer.
        self._hooks = [
            self._model.get_input_embeddings().register_forward_pre_hook(self._note_input),
            self._model.get_output_embeddings().register_forward_hook(self._note_logits),
        ]
        return self

    def __exit__(self, *error: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def _note_input(self, module: Any, args: tuple[Tensor, ...]) -> None:
        rows, tokens = args[0].shape
        self.before_call(tokens)
        self.fed.append((rows, tokens))

    def _note_logits(self, module: Any, args: Any, logits: Tensor) -> None:
        self.logits_rows += logits.shape[:-1].numel()

    @property
    def tokens_read(self) -> int:
        return sum(rows * tokens for rows, tokens in self.fed)

    def clear(self) -> None:
        self.fed, self.logits_rows = [], 0

    def check_read(self, tokens: int) -> None:
        assert self.tokens_read == tokens, f"It read {self.tokens_read} tokens, not {tokens}."

    def check_written(self, answers: int, new_tokens: int) -> None:
        written, expected = self.logits_rows, answers * new_tokens
        if self._side == "kvpress":  # it makes logits that it does not use, so count its steps
            written = answers + sum(rows for rows, tokens in self.fed if tokens == 1)
        assert written == expected, f"It wrote {written} tokens, not {expected}."
